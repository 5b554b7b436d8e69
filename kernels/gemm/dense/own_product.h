#pragma once

#include "rhea/kernels/gemm/dense/cublas_lt.h"

namespace rhea::kernels {

/// A smaller result than these 48 tiles leaves much of the GPU idle, where cuBLASLt would take smaller tiles.
constexpr int64_t kFewestOwnResults = 3 << 20;

/// Whether rhea's own kernel takes the product: on Hopper, in bf16, without a bias, and laid out as one of a Linear's.
bool suits_own_product(const LtProduct& product);

/// It also adds a weight's gradient to a bf16 `out`, and then rounds stochastically under `seed`.
void run_own_product(const LtProduct& product, int64_t seed = 0);

}  // namespace rhea::kernels
