#pragma once

#include "rhea/kernels/common/types.h"
#include "rhea/kernels/cross_entropy/logit_cap.h"

namespace rhea::kernels {

struct CrossEntropyArgs {
  float* out;  ///< Each row's loss or, without labels, its log-sum-exp.
  void* logits;
  const int64_t* labels;     ///< May be null.
  const float* grad_scale;   ///< May be null.
  const float* log_sum_exp;  ///< May be null.
  int64_t rows, row_stride, first_id;
  int columns;
  Dtype dtype;
  LogitCap::Curve curve;
  float cap, z_loss;
  float* z_losses;  ///< May be null.
};

void launch_cross_entropy(const CrossEntropyArgs& args, Stream stream);

}  // namespace rhea::kernels
