#include "rhea/framework/nn/norm.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/kernels/rms_norm/rms_norm.h"

namespace rhea {

RmsNorm::RmsNorm(const Scope& scope, int64_t dim, double eps, NormGain gain)
    : Module(scope), eps_(eps), offset_(offset_of(gain)), quantizer_(context().recipe->quantizer(path())) {
  if (dim > kernels::kMaxNormWidth)
    throw InputError(path(), " is ", dim, " wide; the limit is ", kernels::kMaxNormWidth);
  if (gain == NormGain::kNone) {
    ones_ = at::ones({dim}, context().options());
  } else {
    weight_ = &add_weight({{"weight", {dim}, Role::kVector, Init::constant(1 - offset_of(gain))}});
  }
}

Tensor RmsNorm::operator()(Residual& x) { return normalise(x, Quantizer::none()).carrier(); }

// TP gathers the result in 16 bits first, and the kernel that makes the quantized transpose knows no offset.
Activation RmsNorm::for_linear(Residual& x) {
  return normalise(x, tp().size() == 1 && offset_ == 0 ? quantizer_ : Quantizer::none());
}

// s = the sum of the stream's terms    y = weight * s / sqrt(mean(s^2) + eps), for each row of [tokens, dim]
// One kernel gives both, and s becomes the stream. Its gradient and that of y meet in one backward kernel too.
Activation RmsNorm::normalise(Residual& x, const Quantizer& quantizer) {
  const Tensors& terms = x.terms();
  std::optional<MatmulInput> quantized;
  std::function<Tensor()> remake;
  const auto forward = [&] {
    const OptionalTensor addend = terms.size() > 1 ? OptionalTensor(terms[1].contiguous()) : std::nullopt;
    const auto [normed, sum, inverse_rms] = quantizer([&](const OptionalTensor& range) {
      return kernels::add_rms_norm(terms[0].contiguous(), addend, weight(), eps_, range, offset_);
    });
    const Tensor input = sum.variable_data();
    remake = [this, input] { return kernels::add_rms_norm(input, {}, weight(), eps_, {}, offset_).normed; };
    const OptionalTensor range = quantizer.range();
    if (!range) {
      offer_to_recompute(normed, remake);
      return Forward{{normed, sum}, {sum, inverse_rms}};
    }
    quantized = {{normed, *range}, input, [this, range = *range, factors = inverse_rms](const Tensor& saved) {
                   return kernels::transposed_rms_norm(saved, factors, weight(), range);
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
  return quantized ? Activation(outputs[0], *quantized, remake) : outputs[0];
}

Tensor RmsNorm::operator()(const Tensor& x) {
  Residual stream(x.dim() == 2 ? x : x.reshape({-1, x.size(-1)}).contiguous());
  const Tensor normed = (*this)(stream);
  return x.dim() == 2 ? normed : normed.view(x.sizes());
}

}  // namespace rhea
