#pragma once

#include <cstdint>

namespace rhea {

/// The function f of an MLP's hidden units. A gated unit is f(gate) * up.
enum class Nonlinearity : uint8_t {
  kSilu,         ///< x * sigmoid(x).
  kGelu,         ///< x * Phi(x), with the normal distribution function.
  kGeluTanh,     ///< GELU's approximation by tanh.
  kRelu,         ///< max(x, 0).
  kReluSquared,  ///< max(x, 0)^2.
  kClampedSilu,  ///< gpt-oss's, and only gated: g * sigmoid(1.702 g) * (clamp(up, -7, 7) + 1), with g = min(gate, 7).
};

namespace kernels {

constexpr float kClampedLimit = 7, kClampedSlope = 1.702F;

}  // namespace kernels
}  // namespace rhea
