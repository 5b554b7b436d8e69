// The two products of a gated MLP that meet SwiGLU. On Hopper each is one kernel; elsewhere, a product and then SwiGLU.
// Either way the product is rounded before SwiGLU reads it. All tensors are contiguous and share a dtype.
#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

struct GatedProduct {
  Tensor gate_up;  ///< x @ weight^T.
  Tensor hidden;   ///< swiglu(gate_up).
};

/// x: [rows, dim]; weight: [2 * width, dim], the gates first.
GatedProduct gated_matmul(const Tensor& x, const Tensor& weight);

/// swiglu_backward(grad @ down, gate_up). grad: [rows, dim]; down: [dim, width].
Tensor gated_matmul_backward(const Tensor& grad, const Tensor& down, const Tensor& gate_up);

}  // namespace rhea::kernels
