#pragma once

#include <numbers>

namespace rhea::kernels {

/// 1 / (1 + exp(-x)). Flushing subnormal numbers to zero spares the instructions that would rescale them.
__device__ inline float squash(float x) {
  x *= -std::numbers::log2e_v<float>;
  asm("ex2.approx.ftz.f32 %0, %0;\n add.f32 %0, %0, 1.0;\n rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// One hidden unit. Every kernel takes it from here, so a recomputed value has the same bits.
struct Swiglu {
  float gate, up, sigmoid;

  __device__ Swiglu(float gate_value, float up_value) : gate(gate_value), up(up_value), sigmoid(squash(gate_value)) {}

  __device__ float value() const { return gate * sigmoid * up; }
  __device__ float grad_gate(float grad) const { return grad * up * sigmoid * (1.0F + gate * (1.0F - sigmoid)); }
  __device__ float grad_up(float grad) const { return grad * (gate * sigmoid); }
};

}  // namespace rhea::kernels
