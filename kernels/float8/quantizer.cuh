#pragma once

#include <cuda_fp8.h>

#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/float8/launch.h"

namespace rhea::kernels {

/// Turns a thread's values into E4M3, and remembers the largest.
class Quantizer {
 public:
  __device__ explicit Quantizer(Float8Range* range) : range_(range), scale_(range != nullptr ? 1 / range->unit : 1) {}

  __device__ uint2 operator()(const Floats<>& values) {
    uint32_t pairs[kPack / 2];
#pragma unroll
    for (int i = 0; i < kPack; i += 2) {
      largest_ = fmaxf(largest_, fmaxf(fabsf(values[i]), fabsf(values[i + 1])));
      pairs[i / 2] = __nv_cvt_float2_to_fp8x2({values[i] * scale_, values[i + 1] * scale_}, __NV_SATFINITE, __NV_E4M3);
    }
    return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  }

  /// The whole warp must call it.
  __device__ void report() const {
    const float largest = reduce_lanes(largest_, kWarp, Max{});
    // Floats that are not negative order as their bits do. After the first few warps, hardly any needs the atomic.
    if (threadIdx.x % kWarp == 0 && largest > range_->seen)
      atomicMax(reinterpret_cast<int*>(&range_->seen), __float_as_int(largest));
  }

 private:
  Float8Range* range_;
  float scale_, largest_ = 0;
};

}  // namespace rhea::kernels
