#pragma once

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

void launch_sum_partials(float* sums, const float* partials, int64_t rows, int64_t columns, Stream stream);

}  // namespace rhea::kernels
