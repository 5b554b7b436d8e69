#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

/// Writes a @ b + bias into `out`, or adds it there. a and b share a dtype; `out` has that dtype or is fp32, in which
/// case the product is never rounded to 16 bits. All three may be strided as cuBLAS allows. A bias needs all in one
/// dtype, and no accumulation.
void matmul_into(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate = false,
                 const OptionalTensor& bias = {});

/// add_stochastically(sum, a @ b, seed) as one kernel, for a weight's gradient. Returns false, having done nothing,
/// where there is no such kernel, or `sum` has too few tiles to keep the GPU busy.
bool add_matmul_stochastically(const Tensor& sum, const Tensor& a, const Tensor& b, int64_t seed);

/// a @ b + bias, in their dtype.
Tensor matmul(const Tensor& a, const Tensor& b, const OptionalTensor& bias = {});

}  // namespace rhea::kernels
