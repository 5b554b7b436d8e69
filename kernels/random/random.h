#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

/// Fills `part` (contiguous fp32), which lies at `offsets` in a tensor of `global_shape`, with normal numbers. Each
/// depends only on the key and its global index, so the parts of any split join to the same tensor, bit for bit.
/// With a `cutoff`, numbers that are more deviations than that from the mean are drawn again. `uniform` gives uniform
/// numbers of that mean and deviation instead.
void fill_normal(const Tensor& part, const Shape& offsets, const Shape& global_shape, uint64_t key, float mean,
                 float deviation, float cutoff = 0, bool uniform = false);

/// fp32 [rows, width], uniform in (0, 1). Each number depends only on `key`, its row's key (int64 [rows]) and its
/// column.
Tensor uniform_rows(const Tensor& row_keys, int64_t width, uint64_t key);

/// x / (1 - rate), but 0 where the number of uniform_rows() is below `rate`. x: contiguous [rows, width].
Tensor dropout_rows(const Tensor& x, const Tensor& row_keys, uint64_t key, double rate);

}  // namespace rhea::kernels
