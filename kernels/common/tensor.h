#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

#include <optional>
#include <vector>

#include "rhea/kernels/common/types.h"

namespace rhea {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using OptionalTensor = std::optional<Tensor>;
using Shape = std::vector<int64_t>;

/// A matrix as a matmul reads it. If it is quantized, `range` has its scale (see float8/float8.h).
struct Operand {
  Tensor values, range;
  Tensor projected;  ///< Under LoRA, its product with the adapter's thin matrix. A transpose has the same one.
};

/// One matrix in both layouts. One that was not asked for has no values.
struct Operands {
  Operand plain, transposed;
};

}  // namespace rhea
