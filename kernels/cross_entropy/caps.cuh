// The curves of logit_cap.h.
#pragma once

#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/cross_entropy/logit_cap.h"

namespace rhea::kernels {

/// A logit after its cap, and the cap's derivative there.
struct Capped {
  float value, slope;
};

struct NoCap {
  __device__ explicit NoCap(float /*limit*/) {}
  __device__ Capped operator()(float z) const { return {z, 1}; }
};

template <class T>
struct TanhCap {
  float limit, inverse;

  __device__ explicit TanhCap(float cap) : limit(cap), inverse(1 / cap) {}
  __device__ Capped operator()(float z) const {
    float t = z * inverse;
    // The instruction's relative error of 2^-11 is below that of a bf16 logit.
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      asm("tanh.approx.f32 %0, %0;" : "+f"(t));
    } else {
      t = tanhf(t);
    }
    return {limit * t, 1 - t * t};
  }
};

struct AlgebraicCap {
  float inverse;

  __device__ explicit AlgebraicCap(float cap) : inverse(1 / cap) {}
  __device__ Capped operator()(float z) const {
    const float factor = rsqrtf(1 + (z * inverse) * (z * inverse));
    return {z * factor, factor * factor * factor};
  }
};

/// Calls the template lambda `function` with the cap's type, for logits of T.
template <class T, class Function>
void dispatch_cap(float limit, LogitCap::Curve curve, const Function& function) {
  if (limit == 0) return function.template operator()<NoCap>();
  if (curve == LogitCap::Curve::kTanh) return function.template operator()<TanhCap<T>>();
  function.template operator()<AlgebraicCap>();
}

}  // namespace rhea::kernels
