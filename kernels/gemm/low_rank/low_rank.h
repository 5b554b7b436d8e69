// LoRA's products. Its own are so thin that their cost is the bytes of the wide matrix that they read or write. So its
// term joins the sums of the large product, as a few more steps along the depth, and its gradients share one pass.
#pragma once

#include "rhea/kernels/gemm/gated/gated_matmul.h"

namespace rhea::kernels {

/// The term left @ right^T, in bf16. left: [rows, rank]; right: [the product's columns, rank].
struct LowRank {
  Tensor left, right;
};

// Each of these three is x @ weight^T + term as one kernel, with results in bf16. x and the weight are bf16 or
// quantized. They return nothing, having done nothing, where there is no such kernel; there is none but on Hopper.

/// A weight in bf16 may be the view of a transpose.
OptionalTensor matmul_plus(const Operand& x, const Operand& weight, const LowRank& term);

/// As gated_matmul(). weight: [2 * width, dim].
std::optional<GatedProduct> gated_matmul_plus(const Operand& x, const Operand& weight, const LowRank& term,
                                              Nonlinearity f);

/// As gated_matmul_backward(). transposed_down: [width, dim]; in bf16, a view.
OptionalTensor gated_matmul_backward_plus(const Operand& grad, const Operand& transposed_down, const LowRank& term,
                                          const Tensor& gate_up, Nonlinearity f, const OptionalTensor& hidden);

/// The gradients of scale * left @ right^T: writes scale * grad @ right into gradients.left, and scale * grad^T @ left
/// into gradients.right, which is fp32. All may be ranges of columns of wider matrices, but for the two `right`.
void low_rank_gradients_into(const LowRank& gradients, const Tensor& grad, const LowRank& term, double scale);

}  // namespace rhea::kernels
