#pragma once

#include <cuda_fp8.h>

#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/float8/launch.h"

namespace rhea::kernels {

/// It is exact, since a unit is a power of two.
__device__ inline float inverse_unit(const Float8Range* range) {
  return range != nullptr ? __fdividef(1, range->unit) : 1;
}

/// Turns a thread's values into FP8, and remembers the largest.
template <__nv_fp8_interpretation_t Format = __NV_E4M3>
class Quantizer {
 public:
  Quantizer() = default;

  /// E5M2's largest code is 128 times E4M3's.
  __device__ explicit Quantizer(Float8Range* range)
      : range_(range), scale_(inverse_unit(range) * (Format == __NV_E4M3 ? 1 : 128)) {}

  /// The two codes are the low half of the word.
  __device__ uint32_t operator()(float first, float second) {
    largest_ = fmaxf(largest_, fmaxf(fabsf(first), fabsf(second)));
    return __nv_cvt_float2_to_fp8x2({first * scale_, second * scale_}, __NV_SATFINITE, Format);
  }

  __device__ uint2 operator()(const Floats<>& x) {
    Quantizer& pair = *this;
    return {pair(x[0], x[1]) | pair(x[2], x[3]) << 16, pair(x[4], x[5]) | pair(x[6], x[7]) << 16};
  }

  /// The whole warp must call it. After the first few warps, hardly any needs the atomic.
  __device__ void report() const {
    const float largest = reduce_lanes(largest_, kWarp, Max{});
    if (lane_of_warp() == 0 && largest > range_->seen) raise(largest);
  }

  /// For a range whose peak never fades, so that only the rare values above it matter.
  __device__ void report_above_peak() const {
    if (largest_ > range_->peak && largest_ > __ldcg(&range_->seen)) raise(largest_);
  }

 private:
  /// Floats that are not negative order as their bits do.
  __device__ void raise(float largest) const {
    atomicMax(reinterpret_cast<int*>(&range_->seen), __float_as_int(largest));
  }

  Float8Range* range_ = nullptr;
  float scale_ = 1, largest_ = 0;
};

/// Writes the codes of four weights.
__device__ inline void store_codes(uint8_t* codes, const Pack<__nv_bfloat16, 4>& weights, Float8Range* range) {
  Quantizer<> pair(range);
  *reinterpret_cast<uint32_t*>(codes) = pair(weights[0], weights[1]) | pair(weights[2], weights[3]) << 16;
  pair.report_above_peak();
}

}  // namespace rhea::kernels
