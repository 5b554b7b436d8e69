#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// Which of r rotated channels turn together: i and i + r / 2, as in Llama, or 2i and 2i + 1, as in GPT-J.
enum class RopePairs : uint8_t { kHalves, kNeighbours };

}  // namespace rhea

namespace rhea::kernels {

constexpr int64_t kMaxHeadSize = 256;

/// Rotates the first r channels of each query and key head, and passes everything else through.
/// qkv, out: contiguous [batch, length, heads + 2 * kv_heads, size]; `out` may be `qkv`. size is even; kv_heads may be
/// 0. table: fp32 [rows, r], each row the cosines and then the sines of a position's angles. r is even, and may be 0.
/// positions: int32 [batch, length], each below `rows`. By default a token's position is its place in its row.
/// norm_weight: [2, size]. If given, query and key heads are first RMS-normalised, with norm_offset + its two rows as
/// gains. Computed in fp32 and rounded once.
void rope_into(const Tensor& out, const Tensor& qkv, int64_t heads, const Tensor& table,
               const OptionalTensor& norm_weight, double eps, const OptionalTensor& positions = {},
               RopePairs pairs = RopePairs::kHalves, double norm_offset = 0);

struct RopeGradients {
  Tensor qkv;
  Tensor norm_weight;  ///< fp32 [2, size]; undefined without a norm.
};

/// grad_q, grad_k, grad_v: contiguous [batch, length, heads or kv_heads, size].
/// qkv is the forward pass's input, needed only together with norm_weight.
/// With a range (see float8.h), the gradient of qkv is quantized. `size` and r must then be multiples of 16.
RopeGradients rope_backward(const Tensor& grad_q, const Tensor& grad_k, const Tensor& grad_v, const Tensor& table,
                            const OptionalTensor& qkv, const OptionalTensor& norm_weight, double eps,
                            const OptionalTensor& positions = {}, RopePairs pairs = RopePairs::kHalves,
                            double norm_offset = 0, const OptionalTensor& range = {});

}  // namespace rhea::kernels
