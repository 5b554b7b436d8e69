#pragma once

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

struct Stack {
  void* data;
  int64_t count, rows, columns;
  Dtype dtype;
};

void launch_slice_sums(float* sums, Stack x, bool by_rows, bool squares, Stream stream);
void launch_scale_rows(Stack out, Stack x, const float* factors, Stream stream);
void launch_take_slices(Stack out, Stack x, bool by_rows, const int64_t* index, Stream stream);

}  // namespace rhea::kernels
