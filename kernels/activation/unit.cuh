#pragma once

#include "rhea/kernels/activation/nonlinearity.h"
#include "rhea/kernels/activation/swiglu.cuh"

namespace rhea::kernels {

/// One hidden unit, with the interface of Swiglu. `f` is the function at the gate, and `slope` its derivative.
template <Nonlinearity Function>
struct Unit {
  float f, slope, up, up_slope = 1;

  __device__ Unit(float gate, float up_value) : up(up_value) {
    if constexpr (Function == Nonlinearity::kGelu) {
      const float below = normcdff(gate);
      f = gate * below;
      slope = below + gate * 0.39894228F * __expf(-0.5F * gate * gate);
    } else if constexpr (Function == Nonlinearity::kGeluTanh) {
      // (1 + tanh(u)) / 2 = sigmoid(2u), and 2u = x * (a + b x^2).
      constexpr float kLinear = 1.5957691F;
      constexpr float kCubic = 0.044715F * kLinear;
      gate_by_sigmoid(gate, gate * (kLinear + kCubic * gate * gate), kLinear + 3 * kCubic * gate * gate);
    } else if constexpr (Function == Nonlinearity::kClampedSilu) {
      // Comparisons hand a NaN on, which fminf() would not.
      const float clamped = gate > kClampedLimit ? kClampedLimit : gate;
      gate_by_sigmoid(clamped, kClampedSlope * clamped, kClampedSlope);
      if (gate > kClampedLimit) slope = 0;
      if (fabsf(up) > kClampedLimit) {
        up = copysignf(kClampedLimit, up);
        up_slope = 0;
      }
      up += 1;
    } else {
      const float positive = gate < 0 ? 0 : gate;
      f = Function == Nonlinearity::kRelu ? positive : positive * positive;
      slope = Function == Nonlinearity::kRelu ? static_cast<float>(gate > 0) : 2 * positive;
    }
  }

  /// f = x * sigmoid(inner).
  __device__ void gate_by_sigmoid(float x, float inner, float inner_slope) {
    const float sigmoid = squash(inner);
    f = x * sigmoid;
    slope = sigmoid + f * (1 - sigmoid) * inner_slope;
  }

  __device__ float value() const { return f * up; }
  __device__ float grad_gate(float grad) const { return grad * up * slope; }
  __device__ float grad_up(float grad) const { return grad * f * up_slope; }
};

}  // namespace rhea::kernels
