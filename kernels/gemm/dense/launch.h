#pragma once

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

/// out = a @ b, in bf16. Every tensor and each of its rows is 16-byte aligned.
struct MatmulArgs {
  /// The three products of a Linear.
  enum class Form : uint8_t {
    kForward,         ///< a is row-major, and b column-major.
    kInputGradient,   ///< Both are row-major.
    kWeightGradient,  ///< a is column-major and b row-major.
  };

  void* out;
  const void *a, *b;
  int m, n, k;
  int64_t out_stride, a_stride, b_stride;  ///< In elements: whichever of the tensor's strides is not 1.
  Form form;
  bool is_fp32, accumulate;  ///< Either only for a weight's gradient. A bf16 sum is rounded stochastically.
  float seed;                ///< Of that rounding.
  int* next_tile;            ///< If set, a zero from which the tiles are dealt out as multiprocessors become free.
};

/// Only for a Hopper GPU, in a build for one.
void launch_matmul(const MatmulArgs& args, Stream stream);

}  // namespace rhea::kernels
