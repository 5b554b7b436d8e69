#pragma once

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

struct SwigluArgs {
  void* out;
  const void* gate_up;
  const void* grad;      ///< Null in the forward pass.
  const float* weights;  ///< May be null.
  float* grad_weights;   ///< Only in the backward pass, with weights.
  int64_t rows, width;
  Dtype dtype;
};

void launch_swiglu(const SwigluArgs& args, Stream stream);

}  // namespace rhea::kernels
