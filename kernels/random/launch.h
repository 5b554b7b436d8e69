#pragma once

#include "rhea/kernels/random/counter.h"

namespace rhea::kernels {

constexpr int kMaxRandomAxes = 6;

struct NormalArgs {
  float* out;
  int64_t count, first_index;
  int64_t sizes[kMaxRandomAxes], global_strides[kMaxRandomAxes];
  int axes;
  uint64_t key;
  float mean, deviation;

  RHEA_HOST_DEVICE void fill(int64_t element) const {
    int64_t index = first_index;
    int64_t rest = element;
    for (int axis = axes - 1; axis >= 0; --axis) {
      index += rest % sizes[axis] * global_strides[axis];
      rest /= sizes[axis];
    }
    out[element] = mean + deviation * random_normal(key, index);
  }
};

void launch_normal(const NormalArgs& args, Stream stream);

}  // namespace rhea::kernels
