#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

/// The sum along axis 0, in a fixed order, of what the blocks of a kernel have each written: contiguous fp32.
/// ATen's sum takes several times as long on a few hundred short rows.
Tensor sum_partials(const Tensor& partials);

}  // namespace rhea::kernels
