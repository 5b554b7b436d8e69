// The products of gated experts. `ends` is as sort_by_expert returns it for an alignment of expert_row_alignment().
// Rows after the last expert's are not written.
//
// On Hopper, each is one kernel, which gathers rows as it loads them and has SwiGLU or its derivative as an epilogue.
// Otherwise they are made of embedding(), grouped_matmul() and activate().
#pragma once

#include "rhea/kernels/activation/activation.h"
#include "rhea/kernels/gemm/gated/gated_matmul.h"

namespace rhea::kernels {

/// What each expert's rows must be a multiple of, for tensors with the device and dtype of `x`.
int64_t expert_row_alignment(const Tensor& x);

/// Row i of a product is row index[i] of its operand, and `ends` is as sort_by_expert() returns it. A weight then has
/// the experts as its first axis. The default is one MLP with SwiGLU.
struct Routing {
  Tensor index, ends;
  HiddenUnits units;
};

/// A contiguous matrix. With an index, it stands for embedding(matrix, index, 0), which is then never written.
struct SortedRows {
  Tensor matrix, index;

  int64_t count() const { return (index.defined() ? index : matrix).size(0); }
};

/// Row index[i] of x for each i, or zeros for -1. They are copied only if the products cannot gather them.
SortedRows sorted_rows(const Tensor& x, const Tensor& index);

/// gate_up = x @ weight[e]^T over the rows of each expert e, and its hidden units. weight: [experts, 2 * width, dim].
GatedProduct expert_units(const SortedRows& x, const Tensor& weight, const Tensor& ends, const HiddenUnits& units);

/// The gradients of gate_up and of the rows' weights, where the hidden units' is grad @ down[e]. down: [experts, dim,
/// width].
HiddenUnitGradients expert_units_backward(const SortedRows& grad, const Tensor& down, const Tensor& gate_up,
                                          const Tensor& ends, const HiddenUnits& units);

/// As grouped_matmul().
Tensor expert_matmul(const Tensor& x, const Tensor& matrices, const Tensor& ends);

/// As grouped_outer_into(). Hopper's kernel needs an index on one side, and adds in fp32 without rounding first.
void expert_outer_into(const Tensor& out, const SortedRows& a, const SortedRows& b, const Tensor& ends,
                       bool accumulate);

}  // namespace rhea::kernels
