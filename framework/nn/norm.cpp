#include "rhea/framework/nn/norm.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/autograd.h"
#include "rhea/framework/nn/recompute.h"
#include "rhea/kernels/rms_norm/rms_norm.h"

namespace rhea {

RmsNorm::RmsNorm(const Scope& scope, int64_t dim, double eps)
    : Module(scope), weight_(add_weight({{"weight", {dim}, Role::kVector, Init::constant(1)}})), eps_(eps) {
  if (dim > kernels::kMaxNormWidth)
    throw InputError(path(), " is ", dim, " wide; the limit is ", kernels::kMaxNormWidth);
}

Tensor RmsNorm::operator()(Residual& x) {
  const Tensors& terms = x.terms();
  const auto forward = [&] {
    const OptionalTensor addend = terms.size() > 1 ? OptionalTensor(terms[1].contiguous()) : std::nullopt;
    const auto [normed, sum, inverse_rms] = kernels::add_rms_norm(terms[0].contiguous(), addend, weight_.value(), eps_);
    offer_to_recompute(context(), normed, [this, input = sum.variable_data()] {
      return kernels::add_rms_norm(input, {}, weight_.value(), eps_).normed;
    });
    return Forward{{normed, sum}, {sum, inverse_rms}};
  };
  const auto backward = [this, count = terms.size()](const Tensors& grads, const Tensors& saved) {
    if (!grads[0].defined()) return Tensors(count, grads[1]);
    const auto grad =
        kernels::add_rms_norm_backward(grads[0], if_defined(grads[1]), saved[0], saved[1], weight_.value());
    weight_.add_gradient(grad.weight);
    return Tensors(count, grad.input);
  };
  const Tensors outputs = differentiable(terms, forward, backward);
  x = Residual(outputs[1]);
  return outputs[0];
}

Tensor RmsNorm::operator()(const Tensor& x) {
  Residual stream(x);
  return (*this)(stream);
}

}  // namespace rhea
