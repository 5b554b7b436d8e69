#pragma once

#include "rhea/kernels/float8/launch.h"

namespace rhea::kernels {

/// A product a @ b^T of E4M3 operands, which both run along k. Tensors are 16-byte aligned, and all but `b` are
/// contiguous. `depth` and `width` are multiples of 16.
struct Float8MatmulArgs {
  enum class Form : uint8_t {
    kUnits,          ///< The product is gate_up, and `codes` gets its hidden units. b: [groups, 2 * width, depth].
    kUnitsBackward,  ///< The product is the hidden units' gradient, and `codes` gets that of gate_up.
    kRows,           ///< out: bf16 [rows, width]. Only with groups.
    kOuter,          ///< The groups cut `depth`. b: [width, depth]; out: [groups, rows, width], in bf16 or fp32.
    kAdded,          ///< The product is added to the bf16 `out`, which is rounded stochastically. Only without groups.
  };

  Form form;
  const uint8_t *a, *b;  ///< [rows, depth] and [groups, width, depth].
  const Float8Range *a_range, *b_range;
  int rows, depth, width;
  int64_t b_row_stride, b_group_stride;
  int* next_tile;  ///< If set, a zero from which the tiles are dealt out as multiprocessors become free.

  const int32_t* ends;  ///< Null for one dense product. Otherwise multiples of 128.
  int groups;
  const int64_t* index;      ///< For the units of groups: which row of `a` each row is, or -1 for zeros.
  const float* row_weights;  ///< Likewise. They multiply the hidden units.
  float* row_weight_grads;   ///< As in ExpertMatmulArgs.

  void* out;  ///< For the units: gate_up, bf16 [rows, 2 * width], which the backward pass reads.
  bool is_fp32, accumulate;
  float seed;
  Float8Target codes;
  Float8Target hidden;  ///< The backward pass makes the hidden units again, transposed.
};

/// Only for a Hopper GPU, in a build for one.
void launch_float8_matmul(const Float8MatmulArgs& args, Stream stream);

}  // namespace rhea::kernels
