#pragma once

#include <numbers>

#include "rhea/kernels/random/counter.h"

namespace rhea::kernels {

constexpr int kMaxRandomAxes = 6;

struct RandomArgs {
  float* out;
  int64_t count, first_index;
  int64_t sizes[kMaxRandomAxes], global_strides[kMaxRandomAxes];
  int axes;
  uint64_t key;
  float mean, deviation;
  bool uniform;
  float cutoff;

  RHEA_HOST_DEVICE void fill(int64_t element) const {
    int64_t index = first_index;
    int64_t rest = element;
    for (int axis = axes - 1; axis >= 0; --axis) {
      index += rest % sizes[axis] * global_strides[axis];
      rest /= sizes[axis];
    }
    out[element] = mean + deviation * draw(index);
  }

  RHEA_HOST_DEVICE float draw(int64_t index) const {
    constexpr float kRootOf3 = std::numbers::sqrt3_v<float>;
    if (uniform) return kRootOf3 * random_uniform(key, index);
    float x = random_normal(key, index);
    for (uint64_t attempt = 0; cutoff > 0 && fabsf(x) > cutoff; ++attempt)
      x = random_normal(random_bits(~key, attempt), index);
    return x;
  }
};

void launch_random(const RandomArgs& args, Stream stream);

struct RowDrawArgs {
  void* out;
  const void* x;            ///< If set, the draws are not written, but drop elements of this.
  const int64_t* row_keys;  ///< [rows].
  int64_t rows, width;
  uint64_t key;
  float rate;
  Dtype dtype;

  /// Uniform in (0, 1).
  RHEA_HOST_DEVICE float draw(int64_t row, int64_t column) const {
    return (random_uniform(random_bits(key, row_keys[row]), column) + 1) / 2;
  }
};

void launch_row_draws(const RowDrawArgs& args, Stream stream);

}  // namespace rhea::kernels
