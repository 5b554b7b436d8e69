#pragma once

#include "rhea/kernels/gemm/gated/launch.h"

namespace rhea::kernels {

struct Float8Range;

/// In bf16, with left @ right^T added to the product. Without `gate_up`, `out` is just that product, of `width`
/// columns. With ranges, x and the weight are E4M3 instead, and the backward pass's weight is [width, dim].
struct LowRankArgs : GatedMatmulArgs {
  const void *left, *right;  ///< [rows, rank] and [the product's columns, rank].
  int rank;                  ///< A multiple of 8.
  const Float8Range *x_range, *weight_range;
};

/// Only for a Hopper GPU, in a build for one.
void launch_low_rank_matmul(const LowRankArgs& args, Stream stream);

/// A block reads this many columns of `rows_per_block` rows, and writes its own share of both results.
constexpr int kLowRankColumns = 512;

/// All but the floats are bf16, and every row is 16-byte aligned.
struct LowRankGradientArgs {
  const void *grad, *left, *right;  ///< [rows, columns], [rows, rank] and [columns, rank].
  void* grad_left;
  float* grad_right;
  float *left_shares, *right_shares;  ///< [blocks across, rows, rank] and [blocks down, columns, rank].
  int64_t grad_stride, left_stride, grad_left_stride;
  int rows, columns;
  int rank;            ///< 8, 16 or 32.
  int rows_per_block;  ///< A multiple of 16.
  float scale;
};

void launch_low_rank_gradients(const LowRankGradientArgs& args, Stream stream);

}  // namespace rhea::kernels
