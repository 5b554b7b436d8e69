#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

struct AttentionResult {
  Tensor out;          ///< Contiguous [batch, length, heads, size].
  Tensor log_sum_exp;  ///< For the backward pass; its layout is the back end's.
};

/// Keeps attention within documents. documents: each token's number, [batch, length]. The result is what attention()
/// adds to its scores, [batch, 1, length, length].
Tensor document_mask(const Tensor& documents, at::ScalarType dtype);

/// Causal attention, scaled by 1 / sqrt(size). q: [batch, length, heads, size]; k, v: the same with a divisor of
/// `heads`. They may be slices of one tensor along the head axis.
///
/// 16-bit heads whose size is a multiple of 8 run on cuDNN, or on flash attention where cuDNN lacks the size or
/// deterministic algorithms are on; with a mask, memory-efficient attention takes flash's place. Other GPU inputs take
/// the plain formula, whose memory grows with length^2.
AttentionResult attention(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask = {});

struct AttentionGradients {
  Tensor q, k, v;  ///< Contiguous.
};

AttentionGradients attention_backward(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v,
                                      const AttentionResult& result, const OptionalTensor& mask = {});

}  // namespace rhea::kernels
