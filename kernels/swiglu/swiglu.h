#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

/// Returns silu(gate) * up, [rows, width], computed in fp32 and rounded once.
/// gate_up: contiguous [rows, 2 * width], the gate first.
Tensor swiglu(const Tensor& gate_up);

/// Returns the gradient of gate_up, given that of swiglu(gate_up).
Tensor swiglu_backward(const Tensor& grad, const Tensor& gate_up);

}  // namespace rhea::kernels
