#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

constexpr int64_t kMaxHeadSize = 256;

/// Rotates channel i with channel i + size / 2 in each query and key head, and passes the value heads through.
/// qkv, out: contiguous [batch, length, heads + 2 * kv_heads, size]; `out` may be `qkv`. size is even.
/// table: fp32 [length or more, size], each row the cosines and then the sines of a position's angles.
/// norm_weight: [2, size]. If given, query and key heads are first RMS-normalised, with its two rows as weights.
/// Computed in fp32 and rounded once.
void rope_into(const Tensor& out, const Tensor& qkv, int64_t heads, const Tensor& table,
               const OptionalTensor& norm_weight, double eps);

struct RopeGradients {
  Tensor qkv;
  Tensor norm_weight;  ///< fp32 [2, size]; undefined without a norm.
};

/// grad_q, grad_k, grad_v: contiguous [batch, length, heads or kv_heads, size].
/// qkv is the forward pass's input, needed only together with norm_weight.
RopeGradients rope_backward(const Tensor& grad_q, const Tensor& grad_k, const Tensor& grad_v, const Tensor& table,
                            const OptionalTensor& qkv, const OptionalTensor& norm_weight, double eps);

}  // namespace rhea::kernels
