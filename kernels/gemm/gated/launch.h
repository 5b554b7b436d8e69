#pragma once

#include "rhea/kernels/activation/nonlinearity.h"
#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

/// All tensors are 16-bit, contiguous and 16-byte aligned, and `width` and `dim` are multiples of 8.
struct GatedMatmulArgs {
  const void* x;       ///< [rows, dim]: the MLP's input, or its output's gradient.
  const void* weight;  ///< [2 * width, dim] in the forward pass, and [dim, width] in the backward pass.
  void* gate_up;       ///< [rows, 2 * width]: written in the forward pass, and read in the backward pass.
  void* out;           ///< The hidden units, or the gradient of gate_up.
  int rows, dim, width;
  bool backward;
  Dtype dtype;
  Nonlinearity function = Nonlinearity::kSilu;  ///< Or kGeluTanh.
  void* hidden = nullptr;                       ///< If set, the backward pass writes the hidden units again.
  int* next_tile = nullptr;  ///< If set, a zero from which the tiles are dealt out as multiprocessors become free.
};

/// Only for a Hopper GPU, in a build for one.
void launch_gated_matmul(const GatedMatmulArgs& args, Stream stream);

}  // namespace rhea::kernels
