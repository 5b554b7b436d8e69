#pragma once

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

struct GroupedArgs {
  void* out;
  const void *a, *b;
  const int32_t* ends;
  int64_t groups, rows, a_width, out_width;
  int64_t b_k_stride, b_n_stride;
  bool outer, accumulate;
  Dtype dtype;
  bool out_is_fp32;  ///< For outer products; otherwise it has `dtype`.
};

void launch_grouped(const GroupedArgs& args, Stream stream);

}  // namespace rhea::kernels
