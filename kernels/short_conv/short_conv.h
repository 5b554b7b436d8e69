// A causal convolution of a few taps, each channel by itself, and then SiLU:
//
//   y[t] = silu(the sum over j of weight[:, taps - 1 - j] * x[t - j])      x, y: [batch, length, channels]
//
// Tokens before the start of t's document count as zeros. `starts` is as in DocumentBounds.
#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

/// weight: [channels, taps], in x's dtype.
Tensor short_conv(const Tensor& x, const Tensor& weight, const OptionalTensor& starts);

struct ShortConvGradients {
  Tensor x;
  Tensor weight;  ///< fp32.
};

ShortConvGradients short_conv_backward(const Tensor& x, const Tensor& weight, const OptionalTensor& starts,
                                       const Tensor& grad);

}  // namespace rhea::kernels
