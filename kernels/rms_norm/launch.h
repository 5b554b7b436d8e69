#pragma once

#include "rhea/kernels/float8/launch.h"

namespace rhea::kernels {

struct RmsNormArgs {
  void* normed;
  void* sum;  ///< Written only when there is an addend.
  float* inverse_rms;
  const void* x;
  const void* addend;  ///< May be null.
  const void* weight;
  int64_t rows;
  int width;
  float eps;
  Dtype dtype;
  Float8Range* range;  ///< If set, `normed` is E4M3.
  float offset;        ///< Added to the weight.
};

struct RmsNormBackwardArgs {
  void* grad_input;
  float* weight_partials;  ///< [blocks, width]
  const void* grad_normed;
  const void* grad_sum;  ///< May be null.
  const void* sum;
  const float* inverse_rms;
  const void* weight;
  int64_t rows;
  int width, blocks;
  Dtype dtype;
  float offset;
};

void launch_rms_norm(const RmsNormArgs& args, Stream stream);
void launch_rms_norm_backward(const RmsNormBackwardArgs& args, Stream stream);

}  // namespace rhea::kernels
