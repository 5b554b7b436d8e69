#pragma once

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

/// All tensors are 16-bit and 16-byte aligned, and m, n and k are multiples of 8.
struct BatchedMatmulArgs {
  void* out;
  const void *a, *b;
  const void* addend;  ///< May be null.
  int count, m, n, k;
  bool a_is_k_major, b_is_k_major;  ///< Whether k is the operand's contiguous axis.
  bool symmetric;
  float alpha, beta;
  Dtype dtype, out_dtype;
  int* next_tile = nullptr;  ///< If set, a zero from which the tiles are dealt out as multiprocessors become free.
};

/// Only for a Hopper GPU, in a build for one.
void launch_batched_matmul(const BatchedMatmulArgs& args, Stream stream);

}  // namespace rhea::kernels
