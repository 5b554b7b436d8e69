#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

struct AttentionResult {
  Tensor out;          ///< Contiguous [batch, length, heads, size].
  Tensor log_sum_exp;  ///< For the backward pass; its layout is the back end's.
};

/// Causal attention, scaled by 1 / sqrt(size). q: [batch, length, heads, size]; k, v: the same with a divisor of
/// `heads`. They may be slices of one tensor along the head axis.
///
/// 16-bit heads whose size is a multiple of 8 run on cuDNN, or on flash attention where cuDNN lacks the size or
/// deterministic algorithms are on. Other GPU inputs take the plain formula, whose memory grows with length^2.
AttentionResult attention(const Tensor& q, const Tensor& k, const Tensor& v);

struct AttentionGradients {
  Tensor q, k, v;  ///< Contiguous.
};

AttentionGradients attention_backward(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v,
                                      const AttentionResult& result);

}  // namespace rhea::kernels
