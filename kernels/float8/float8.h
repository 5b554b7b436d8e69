// E4M3 matrices and their products. Most GPUs multiply only operands that both run along k, so a matrix that serves two
// products is written as it lies and transposed. Where a product can read it either way, the transpose is only a view.
//
// A range is four fp32 on the device (a Float8Range): the unit that codes are multiples of, and the largest magnitude
// seen, which every op here raises. Values beyond 448 units saturate. Inputs are contiguous, bf16 on a GPU, and have
// sides that are multiples of 16. Only a matrix that is not transposed may have any number of rows.
#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

class ArgCheck;

constexpr int64_t kFloat8Multiple = 16;
constexpr float kLargestFloat8 = 448;

enum class Layouts : uint8_t { kPlain, kTransposed, kBoth };

Operands quantize(const Tensor& x, const Tensor& range, Layouts layouts);

Operand transposed_float8(const Operand& x);

/// For rows that sort_by_expert() has laid out in groups. Those after the last of `ends` are neither read nor written.
Operands quantize_sorted(const Tensor& x, const Tensor& ends, const Tensor& range, Layouts layouts);

/// The same for rows that are copies: each is row index[i] of x, or zeros for -1.
Operands gather_sorted(const Operand& x, const Tensor& index, const Tensor& ends, Layouts layouts);

/// E5M2 in both layouts, for the gradient of logits, whose values span more powers of two than E4M3 has.
Operands quantize_to_e5m2(const Tensor& x, const Tensor& range);

/// Rewrites the codes of weights of any shape, perhaps only of those whose unit is new. It may leave
/// out of a range what lies below its peak.
void requantize(const std::vector<Operand>& codes, const Tensors& weights, bool only_new_units = false);

Operand quantized_swiglu(const Tensor& gate_up, const Tensor& range);

struct QuantizedSwigluGradient {
  Operands gate_up;
  Operand transposed_hidden;  ///< Made again here, so that the forward pass need not keep it.
};

QuantizedSwigluGradient quantized_swiglu_backward(const Tensor& grad, const Tensor& gate_up, const Tensor& grad_range,
                                                  const Tensor& hidden_range);

struct Float8Sum {
  OptionalTensor bias;
  bool accumulate = false;
  bool fast = false;  ///< Sums with fewer bits. It suits the forward pass, whose sums are short.
};

/// Writes a @ b^T into `out`, or adds it there.
void float8_matmul_into(const Tensor& out, const Operand& a, const Operand& b, const Float8Sum& sum = {});

/// Uninitialised E4M3 on the device of `like`.
Tensor blank_codes(const Tensor& like, int64_t rows, int64_t columns);

void check_quantizable(const ArgCheck& check, const Tensor& x, const Tensor& range, bool transposed = true);

}  // namespace rhea::kernels
