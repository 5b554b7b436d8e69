// The products of gated units in FP8, for one MLP or for experts. Operands are as in float8.h.
//
// On Hopper they run on rhea's own kernel, which gathers rows as it loads them, and has SwiGLU or its derivative as an
// epilogue that quantizes its results. That kernel sums as Float8Sum::fast does. Otherwise they are made of several
// ops.
#pragma once

#include "rhea/kernels/float8/float8.h"
#include "rhea/kernels/gemm/experts/expert_matmul.h"

namespace rhea::kernels {

/// What each expert's rows must be a multiple of on this device.
int64_t float8_row_alignment(const Tensor& x);

/// Whether the experts' products have FP8 kernels on this tensor's device, or are imitated there, as on the CPU.
bool has_float8_experts(const Tensor& x);

struct Float8Units {
  Tensor gate_up;
  Operand hidden;
};

/// gate_up = x @ weight^T in `dtype`, and its hidden units. weight: [2 * width, dim].
Float8Units float8_units(const Operand& x, const Operand& weight, const Tensor& hidden_range, at::ScalarType dtype,
                         const Routing& routing = {});

struct Float8UnitGradients {
  QuantizedSwigluGradient codes;
  HiddenUnitGradients wide;  ///< For experts. It has gate_up's own gradient only if the units have biases.
};

/// The hidden units' gradient is grad @ transposed_down^T. transposed_down: [width, dim].
Float8UnitGradients float8_units_backward(const Operand& grad, const Operand& transposed_down, const Tensor& gate_up,
                                          const Tensor& grad_range, const Tensor& hidden_range,
                                          const Routing& routing = {});

/// As add_matmul_stochastically(), for a @ b^T.
bool add_float8_matmul_stochastically(const Tensor& sum, const Operand& a, const Operand& b, int64_t seed);

/// x[rows of e] @ matrices[e]^T. matrices: [experts, width, depth], contiguous along the last axis.
Tensor float8_expert_matmul(const Operand& x, const Operand& matrices, const Tensor& ends, at::ScalarType dtype);

/// Writes a[:, rows of e] @ b[:, rows of e]^T into out[e], or adds it there, which only fp32 allows.
void float8_expert_outer_into(const Tensor& out, const Operand& a, const Operand& b, const Tensor& ends,
                              bool accumulate);

}  // namespace rhea::kernels
