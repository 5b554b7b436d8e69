#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

/// Fills `part` (contiguous fp32), which lies at `offsets` in a tensor of `global_shape`, with normal numbers. Each
/// depends only on the key and its global index, so the parts of any split join to the same tensor, bit for bit.
/// With a `cutoff`, numbers that are more deviations than that from the mean are drawn again. `uniform` gives uniform
/// numbers of that mean and deviation instead.
void fill_normal(const Tensor& part, const Shape& offsets, const Shape& global_shape, uint64_t key, float mean,
                 float deviation, float cutoff = 0, bool uniform = false);

}  // namespace rhea::kernels
