#include "rhea/framework/nn/norm.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/autograd.h"
#include "rhea/framework/nn/recompute.h"
#include "rhea/kernels/rms_norm/rms_norm.h"

namespace rhea {

RmsNorm::RmsNorm(const Scope& scope, int64_t dim, double eps)
    : Module(scope),
      weight_(add_weight({{"weight", {dim}, Role::kVector, Init::constant(1)}})),
      eps_(eps),
      slot_(context().float8 != nullptr ? context().float8->add() : 0) {
  if (dim > kernels::kMaxNormWidth)
    throw InputError(path(), " is ", dim, " wide; the limit is ", kernels::kMaxNormWidth);
}

Tensor RmsNorm::operator()(Residual& x) { return normalise(x, nullptr).value; }

// TP gathers the result in 16 bits first.
Activation RmsNorm::for_linear(Residual& x) { return normalise(x, tp().size() == 1 ? context().float8 : nullptr); }

// s = the sum of the stream's terms    y = weight * s / sqrt(mean(s^2) + eps), for each row of [tokens, dim]
// One kernel gives both, and s becomes the stream. Its gradient and that of y meet in one backward kernel too.
Activation RmsNorm::normalise(Residual& x, Float8Scales* float8) {
  const Tensors& terms = x.terms();
  Activation result{Tensor()};
  const auto forward = [&] {
    const OptionalTensor addend = terms.size() > 1 ? OptionalTensor(terms[1].contiguous()) : std::nullopt;
    const auto run = [&](const OptionalTensor& range) {
      return kernels::add_rms_norm(terms[0].contiguous(), addend, weight_.value(), eps_, range);
    };
    const auto [normed, sum, inverse_rms] = float8 != nullptr ? float8->with_range(slot_, run) : run(std::nullopt);
    const Tensor input = sum.variable_data();
    if (float8 == nullptr) {
      offer_to_recompute(context(), normed,
                         [this, input] { return kernels::add_rms_norm(input, {}, weight_.value(), eps_).normed; });
      return Forward{{normed, sum}, {sum, inverse_rms}};
    }
    const Tensor range = float8->range(slot_);
    result.float8 = {{normed, range}, [this, input, range, factors = inverse_rms] {
                       return kernels::transposed_rms_norm(input, factors, weight_.value(), range);
                     }};
    return Forward{{sum.new_empty_strided(sum.sizes(), {0, 0}), sum}, {sum, inverse_rms}};
  };
  const auto backward = [this, count = terms.size()](const Tensors& grads, const Tensors& saved) {
    if (!grads[0].defined()) return Tensors(count, grads[1]);
    const auto grad =
        kernels::add_rms_norm_backward(grads[0], if_defined(grads[1]), saved[0], saved[1], weight_.value());
    weight_.add_gradient(grad.weight);
    return Tensors(count, grad.input);
  };
  const Tensors outputs = differentiable(terms, forward, backward);
  x = outputs[1];
  result.value = outputs[0];
  return result;
}

Tensor RmsNorm::operator()(const Tensor& x) {
  Residual stream(x);
  return (*this)(stream);
}

}  // namespace rhea
