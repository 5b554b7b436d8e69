#pragma once

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

struct SumRowsArgs {
  void* out;
  const void* rows;
  const int64_t* index;
  int64_t tokens, terms, row_count, width;
  Dtype dtype;
};

void launch_sum_rows(const SumRowsArgs& args, Stream stream);

}  // namespace rhea::kernels
