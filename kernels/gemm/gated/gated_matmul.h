// The two products of a gated MLP that meet its hidden units f(gate) * up. On Hopper each is one kernel, where f is
// SiLU or GELU by tanh; otherwise it is a product and then activate(). Either way the product is rounded before f reads
// it. All tensors are contiguous and share a dtype.
#pragma once

#include "rhea/kernels/activation/nonlinearity.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

struct GatedProduct {
  Tensor gate_up;  ///< x @ weight^T.
  Tensor hidden;   ///< f(gate) * up.
};

/// Whether x's device and sizes allow the single kernel, for `width` units.
bool suits_gated_kernel(const Tensor& x, int64_t width, Nonlinearity f);

/// x: [rows, dim]; weight: [2 * width, dim], the gates first.
GatedProduct gated_matmul(const Tensor& x, const Tensor& weight, Nonlinearity f = Nonlinearity::kSilu);

/// The gradient of gate_up, where the hidden units' is grad @ down. grad: [rows, dim]; down: [dim, width].
/// `hidden` gets the hidden units again, at hardly any cost, so that the forward pass need not keep them.
Tensor gated_matmul_backward(const Tensor& grad, const Tensor& down, const Tensor& gate_up,
                             Nonlinearity f = Nonlinearity::kSilu, const OptionalTensor& hidden = {});

}  // namespace rhea::kernels
