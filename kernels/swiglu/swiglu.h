#pragma once

#include "rhea/kernels/activation/activation.h"

namespace rhea::kernels {

/// Returns silu(gate) * up, [rows, width], computed in fp32 and rounded once.
/// gate_up: contiguous [rows, 2 * width], the gate first.
/// weights: fp32 [rows], a factor for each row.
inline Tensor swiglu(const Tensor& gate_up, const OptionalTensor& weights = {}) {
  return activate(gate_up, {.weights = weights});
}

/// Returns the gradient of gate_up, given that of swiglu(gate_up).
inline Tensor swiglu_backward(const Tensor& grad, const Tensor& gate_up) {
  return activate_backward(grad, gate_up, {}).x;
}

struct WeightedSwigluGradients {
  Tensor gate_up, weights;
};

inline WeightedSwigluGradients weighted_swiglu_backward(const Tensor& grad, const Tensor& gate_up,
                                                        const Tensor& weights) {
  const HiddenUnitGradients grads = activate_backward(grad, gate_up, {.weights = weights});
  return {grads.x, grads.weights};
}

}  // namespace rhea::kernels
