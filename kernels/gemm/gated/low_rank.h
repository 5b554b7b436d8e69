// The two products of gated_matmul.h with LoRA's term in their sums, so that an adapted MLP keeps its epilogues.
// The term is a few more steps along the depth, in bf16. The other operands are bf16 or quantized.
#pragma once

#include "rhea/kernels/gemm/gated/gated_matmul.h"

namespace rhea::kernels {

/// The term left @ right^T. left: [rows, rank]; right: [the product's columns, rank].
struct LowRank {
  Tensor left, right;
};

/// Whether the two functions below have a kernel for x of [rows, dim] and `width` units. There is none but on Hopper.
bool fuses_low_rank(const Operand& x, int64_t width, Nonlinearity f);

/// gate_up = x @ weight^T + term, and its hidden units, both in bf16. weight: [2 * width, dim].
GatedProduct gated_matmul(const Operand& x, const Operand& weight, const LowRank& term, Nonlinearity f);

/// The hidden units' gradient is grad @ transposed_down^T + term. transposed_down: [width, dim]; in bf16, a view.
Tensor gated_matmul_backward(const Operand& grad, const Operand& transposed_down, const LowRank& term,
                             const Tensor& gate_up, Nonlinearity f, const OptionalTensor& hidden);

}  // namespace rhea::kernels
