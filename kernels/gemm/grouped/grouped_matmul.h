// Products in which each group of rows has its own matrix. `ends` (int32 [groups], on the device) is as sort_by_expert
// returns it. bf16 on compute capability 9 or 10, with widths that are multiples of 8, runs on LibTorch's CUTLASS
// kernel; everything else on a general kernel, which uses tensor cores for 16 bits. Neither reads `ends` on the host.
#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

/// x[rows of g] @ matrices[g]. x: contiguous [rows, k]; matrices: [groups, k, n], contiguous or transposed.
/// The result's rows after the last group are not written.
Tensor grouped_matmul(const Tensor& x, const Tensor& matrices, const Tensor& ends);

/// Writes a[rows of g]^T @ b[rows of g] into out[g] (contiguous; fp32 or their dtype), or adds it there.
/// LibTorch's kernel rounds each product to bf16 first.
void grouped_outer_into(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& ends, bool accumulate);

}  // namespace rhea::kernels
