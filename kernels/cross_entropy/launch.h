#pragma once

#include "rhea/kernels/common/types.h"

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
};

void launch_cross_entropy(const CrossEntropyArgs& args, Stream stream);

}  // namespace rhea::kernels
