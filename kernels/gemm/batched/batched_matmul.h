#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

struct MatmulOptions {
  double alpha = 1;
  OptionalTensor addend;  ///< Contiguous, with the result's shape and the operands' dtype.
  double beta = 0;
  bool symmetric = false;               ///< The caller's word that the result is; its upper half may then be a mirror.
  std::optional<at::ScalarType> dtype;  ///< Of the result; by default the operands'.
};

/// Returns alpha * a @ b + beta * addend, accumulated in at least fp32. a: [count, m, k]; b: [count, k, n]; each is
/// contiguous or the transpose of a contiguous tensor.
///
/// On Hopper, large 16-bit products whose sizes are multiples of 8 use a kernel that computes only the lower tiles of
/// a symmetric result, and reads the addend without copying it first. All others use cuBLAS.
Tensor batched_matmul(const Tensor& a, const Tensor& b, const MatmulOptions& options = {});

}  // namespace rhea::kernels
