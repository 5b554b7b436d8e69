// The products of gated units in FP8, for one MLP or for experts. Operands are as in float8.h.
//
// On Hopper they run on rhea's own kernel, which gathers rows as it loads them, and has SwiGLU or its derivative as an
// epilogue that quantizes its results. That kernel sums as Float8Sum::fast does. Otherwise they are made of several
// ops.
#pragma once

#include "rhea/kernels/activation/activation.h"
#include "rhea/kernels/float8/float8.h"

namespace rhea::kernels {

/// What each expert's rows must be a multiple of on this device.
int64_t float8_row_alignment(const Tensor& x);

/// Whether the experts' products have FP8 kernels on this tensor's device, or are imitated there, as on the CPU.
bool has_float8_experts(const Tensor& x);

/// Row i of a product is row index[i] of its operand, and `ends` is as sort_by_expert() returns it. A weight then has
/// the experts as its first axis. The default is one MLP with SwiGLU.
struct Routing {
  Tensor index, ends;
  HiddenUnits units;
};

struct Float8Units {
  Tensor gate_up;
  Float8 hidden;
};

/// gate_up = x @ weight^T in `dtype`, and its hidden units. weight: [2 * width, dim].
Float8Units float8_units(const Float8& x, const Float8& weight, const Tensor& hidden_range, at::ScalarType dtype,
                         const Routing& routing = {});

struct Float8UnitGradients {
  QuantizedSwigluGradient codes;
  HiddenUnitGradients wide;  ///< For experts. It has gate_up's own gradient only if the units have biases.
};

/// The hidden units' gradient is grad @ transposed_down^T. transposed_down: [width, dim].
Float8UnitGradients float8_units_backward(const Float8& grad, const Float8& transposed_down, const Tensor& gate_up,
                                          const Tensor& grad_range, const Tensor& hidden_range,
                                          const Routing& routing = {});

/// x[rows of e] @ matrices[e]^T. matrices: [experts, width, depth], contiguous along the last axis.
Tensor float8_expert_matmul(const Float8& x, const Float8& matrices, const Tensor& ends, at::ScalarType dtype);

/// Writes a[:, rows of e] @ b[:, rows of e]^T into out[e], or adds it there, which only fp32 allows.
void float8_expert_outer_into(const Tensor& out, const Float8& a, const Float8& b, const Tensor& ends, bool accumulate);

}  // namespace rhea::kernels
