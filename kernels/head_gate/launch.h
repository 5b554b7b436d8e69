#pragma once

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

struct HeadGateArgs {
  void* out;  ///< In the backward pass, x's gradient.
  const void *x, *gate;
  const void* weight;  ///< Null without a norm.
  int64_t tokens, gate_stride;
  int heads, size;
  float eps;
  Dtype dtype;

  // For the backward pass.
  const void* grad;
  void* grad_gate;
  float* weight_partials;  ///< [kHeadGateBlocks, size].
};

constexpr int kHeadGateBlocks = 1056;  // Of the backward pass: eight for each of an H100's multiprocessors.

void launch_head_gate(const HeadGateArgs& args, Stream stream);
void launch_head_gate_backward(const HeadGateArgs& args, Stream stream);

}  // namespace rhea::kernels
