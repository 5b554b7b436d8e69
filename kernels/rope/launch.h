#pragma once

#include "rhea/kernels/float8/launch.h"

namespace rhea::kernels {

struct RopeArgs {
  void* out;             ///< The rotated qkv, or the gradient of qkv.
  const void* qkv;       ///< In the backward pass, null without a norm.
  const void* grads[3];  ///< Backward only: those of q, k and v.
  const float* table;
  const int32_t* positions;  ///< May be null.
  const void* norm_weight;   ///< May be null.
  float* weight_partials;    ///< Backward with a norm only: [blocks, 2, size].
  int tokens, length, heads, kv_heads, size, blocks;
  int table_rows, rotated;
  bool neighbours;
  float eps;
  Dtype dtype;
  float norm_offset;
  Float8Range* range;  ///< Backward only. If set, `out` is E4M3, and `rotated` and `size` are multiples of 16.
};

void launch_rope(const RopeArgs& args, Stream stream);
void launch_rope_backward(const RopeArgs& args, Stream stream);

}  // namespace rhea::kernels
