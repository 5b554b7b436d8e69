// A causal convolution of a few taps, each channel by itself, and then SiLU:
//
//   y[t] = silu(the sum over j of weight[:, taps - 1 - j] * x[t - j])      x, y: [batch, length, channels]
//
// Tokens before the start of t's document count as zeros. `starts` is as in DocumentBounds.
#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

/// weight: [channels, taps], in x's dtype. x may be some of the channels of a wider tensor.
Tensor short_conv(const Tensor& x, const Tensor& weight, const OptionalTensor& starts);

/// Writes x's gradient into `grad_x`, which may be such a part too. Returns the weight's, in fp32.
Tensor short_conv_backward(const Tensor& grad_x, const Tensor& x, const Tensor& weight, const OptionalTensor& starts,
                           const Tensor& grad);

}  // namespace rhea::kernels
