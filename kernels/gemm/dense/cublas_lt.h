#pragma once

#include <map>

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

/// out = a @ b + bias, or out plus that. `out` is row-major, and all three are aligned (see is_aligned).
struct LtProduct {
  Tensor out, a, b;
  OptionalTensor bias;
  bool accumulate = false;

  OptionalTensor a_scale, b_scale;  ///< For FP8: their first elements multiply the operands.
  bool fast_accumulation = false;   ///< For FP8: leaves the sums in the tensor cores' narrower registers.
};

/// The first time that it meets a large shape, it times cuBLASLt's candidates and keeps the fastest. That waits for the
/// device, so it does not happen during a capture. With deterministic algorithms, it takes cuBLASLt's own choice.
///
/// Beside collectives, it times them while a stand-in for one holds some multiprocessors. rhea's own kernel is
/// then a candidate too.
void run_on_cublas_lt(const LtProduct& product);

/// The winner's place among the candidates, for each product that has been timed. A key also names the GPU and
/// cuBLASLt's version, so that choices can be shared between ranks and between runs.
using ProductChoices = std::map<std::string, int>;

ProductChoices product_choices();

/// They replace this process's own.
void adopt_product_choices(const ProductChoices& choices);

}  // namespace rhea::kernels
