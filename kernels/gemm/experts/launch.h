#pragma once

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

constexpr int kExpertTileRows = 64;

/// One of the products of gated experts. Operands are 16-bit, contiguous and 16-byte aligned, and widths are multiples
/// of 8.
struct ExpertMatmulArgs {
  enum class Form : uint8_t {
    kUnits,  ///< gate_up = x[index] @ weight^T, and out = p * swiglu(gate_up). weight: [groups, 2 * width, depth].
    kUnitsBackward,  ///< out is gate_up's gradient, given that of the units, x[index] @ weight. weight: [groups, depth,
                     ///< width].
    kRows,           ///< out = x @ weight, with a weight of [groups, depth, width].
    kRowsByTranspose,  ///< out = x @ weight^T, with a weight of [groups, width, depth].
    kOuter,  ///< out[g] = x[index]^T @ weight over g's rows. weight: [rows, width]; out: [groups, depth, width].
    kOuterTransposed,  ///< The same, with an out of [groups, width, depth].
  };

  Form form;
  Dtype dtype;
  void* out;
  const void *x, *weight;
  const int64_t* index;
  const int32_t* ends;
  int groups, rows;
  int depth;  ///< The width of x.
  int width;
  int* next_tile;  ///< If set, a zero from which the tiles are dealt out as multiprocessors become free.

  void* gate_up;             ///< [rows, 2 * width].
  const float* row_weights;  ///< p.
  float* row_weight_grads;   ///< [row_weight_shares(width), rows], whose sum is p's gradient.

  bool is_fp32, accumulate;  ///< Only an outer product may be in fp32, and only fp32 is added to.
};

/// One for every 32 columns of the tiles, which are 256 wide.
constexpr int64_t row_weight_shares(int64_t width) { return round_up(width, 256) / 32; }

/// Only for a Hopper GPU, in a build for one.
void launch_expert_matmul(const ExpertMatmulArgs& args, Stream stream);

}  // namespace rhea::kernels
