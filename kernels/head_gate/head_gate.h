// The gate on a token mixer's results, in one pass. x, gate: [batch, length, heads, size].
//
//   with a norm, as in Gated DeltaNet:   y = weight * x / sqrt(mean(x^2) + eps) * silu(gate), for each head
//   without, as in gated attention:      y = x * sigmoid(gate)
#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

constexpr int64_t kLargestGatedHead = 512;

struct HeadNorm {
  OptionalTensor weight;  ///< [size], in x's dtype. Without one there is no norm.
  double eps = 0;
};

/// x is contiguous. The gate may be some of the channels of a wider contiguous tensor.
Tensor gate_heads(const Tensor& x, const Tensor& gate, const HeadNorm& norm = {});

struct HeadGateGradients {
  Tensor x;
  Tensor weight;  ///< fp32; undefined without a norm.
};

/// Writes the gate's gradient into `grad_gate`, which has its strides.
HeadGateGradients gate_heads_backward(const Tensor& grad_gate, const Tensor& grad, const Tensor& x, const Tensor& gate,
                                      const HeadNorm& norm = {});

}  // namespace rhea::kernels
