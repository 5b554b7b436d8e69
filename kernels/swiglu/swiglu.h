#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

/// Returns silu(gate) * up, [rows, width], computed in fp32 and rounded once.
/// gate_up: contiguous [rows, 2 * width], the gate first.
/// weights: fp32 [rows], a factor for each row.
Tensor swiglu(const Tensor& gate_up, const OptionalTensor& weights = {});

/// Returns the gradient of gate_up, given that of swiglu(gate_up).
Tensor swiglu_backward(const Tensor& grad, const Tensor& gate_up);

struct WeightedSwigluGradients {
  Tensor gate_up, weights;
};

WeightedSwigluGradients weighted_swiglu_backward(const Tensor& grad, const Tensor& gate_up, const Tensor& weights);

}  // namespace rhea::kernels
