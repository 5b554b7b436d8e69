// Row and column operations on stacks of matrices: contiguous [count, rows, columns] in fp32, fp16 or bf16.
// A slice is a row (axis 1) or a column (axis 2).
#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

/// fp32 [count, slices]: each slice's sum of |x|^power, for a power of 1 or 2, added in a fixed order.
Tensor slice_sums(const Tensor& x, int64_t axis, int64_t power);

/// out = x * factors[matrix, row], rounded to out's dtype. factors: fp32 [count, rows]. `out` may share x's memory.
void scale_rows_into(const Tensor& out, const Tensor& x, const Tensor& factors);

/// Slice j of each result is slice index[matrix, j] of x, or +0 where that is negative. So this both selects slices
/// and, with the inverse index, scatters them back. index: int64 [count, slices].
/// A zero that comes from x becomes -0, which leaves +0 to mark what was not selected.
Tensor take_slices(const Tensor& x, int64_t axis, const Tensor& index);

}  // namespace rhea::kernels
