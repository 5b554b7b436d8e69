#include "rhea/framework/nn/norm.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/autograd.h"
#include "rhea/framework/nn/recompute.h"
#include "rhea/kernels/rms_norm/rms_norm.h"

namespace rhea {

RmsNorm::RmsNorm(const Scope& scope, int64_t dim, double eps, NormGain gain)
    : Module(scope),
      eps_(eps),
      offset_(offset_of(gain)),
      slot_(context().float8 != nullptr ? context().float8->add() : 0) {
  if (dim > kernels::kMaxNormWidth)
    throw InputError(path(), " is ", dim, " wide; the limit is ", kernels::kMaxNormWidth);
  if (gain == NormGain::kNone) {
    ones_ = at::ones({dim}, context().options());
  } else {
    weight_ = &add_weight({{"weight", {dim}, Role::kVector, Init::constant(1 - offset_of(gain))}});
  }
}

Tensor RmsNorm::operator()(Residual& x) { return normalise(x, nullptr).value; }

// TP gathers the result in 16 bits first, and the kernel that makes the FP8 transpose knows no offset.
Activation RmsNorm::for_linear(Residual& x) {
  return normalise(x, tp().size() == 1 && offset_ == 0 ? context().float8 : nullptr);
}

// s = the sum of the stream's terms    y = weight * s / sqrt(mean(s^2) + eps), for each row of [tokens, dim]
// One kernel gives both, and s becomes the stream. Its gradient and that of y meet in one backward kernel too.
Activation RmsNorm::normalise(Residual& x, Float8Scales* float8) {
  const Tensors& terms = x.terms();
  Activation result{Tensor()};
  const auto forward = [&] {
    const OptionalTensor addend = terms.size() > 1 ? OptionalTensor(terms[1].contiguous()) : std::nullopt;
    const auto run = [&](const OptionalTensor& range) {
      return kernels::add_rms_norm(terms[0].contiguous(), addend, weight(), eps_, range, offset_);
    };
    const auto [normed, sum, inverse_rms] = float8 != nullptr ? float8->with_range(slot_, run) : run(std::nullopt);
    const Tensor input = sum.variable_data();
    if (float8 == nullptr) {
      offer_to_recompute(context(), normed, [this, input] {
        return kernels::add_rms_norm(input, {}, weight(), eps_, {}, offset_).normed;
      });
      return Forward{{normed, sum}, {sum, inverse_rms}};
    }
    const Tensor range = float8->range(slot_);
    result.float8 = {{normed, range}, [this, input, range, factors = inverse_rms] {
                       return kernels::transposed_rms_norm(input, factors, weight(), range);
                     }};
    return Forward{{sum.new_empty_strided(sum.sizes(), {0, 0}), sum}, {sum, inverse_rms}};
  };
  const auto backward = [this, count = terms.size()](const Tensors& grads, const Tensors& saved) {
    if (!grads[0].defined()) return Tensors(count, grads[1]);
    const auto grad =
        kernels::add_rms_norm_backward(grads[0], if_defined(grads[1]), saved[0], saved[1], weight(), offset_);
    if (weight_ != nullptr) weight_->add_gradient(grad.weight);
    return Tensors(count, grad.input);
  };
  const Tensors outputs = differentiable(terms, forward, backward);
  x = outputs[1];
  result.value = outputs[0];
  return result;
}

Tensor RmsNorm::operator()(const Tensor& x) {
  Residual stream(x.dim() == 2 ? x : x.reshape({-1, x.size(-1)}).contiguous());
  const Tensor normed = (*this)(stream);
  return x.dim() == 2 ? normed : normed.view(x.sizes());
}

}  // namespace rhea
