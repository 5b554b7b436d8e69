#pragma once

#include "rhea/kernels/activation/nonlinearity.h"
#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

struct ActivationArgs {
  void* out;
  const void* x;
  const void* grad;      ///< Null in the forward pass.
  const float* weights;  ///< May be null.
  float* grad_weights;   ///< Only in the backward pass, with weights.
  const void* biases;    ///< May be null.
  const int64_t* bias_rows;
  int64_t rows, units, bias_count;
  Nonlinearity function;
  bool gated;
  Dtype dtype;
};

void launch_activation(const ActivationArgs& args, Stream stream);

}  // namespace rhea::kernels
