#pragma once

#include "rhea/kernels/gemm/dense/cublas_lt.h"

namespace rhea::kernels {

/// Whether rhea's own kernel takes the product: on Hopper, in bf16, without a bias, and laid out as one of a Linear's.
bool suits_own_product(const LtProduct& product);

void run_own_product(const LtProduct& product);

}  // namespace rhea::kernels
