#include "rhea/kernels/gemm/gated/low_rank.h"

#include "rhea/kernels/common/beside_collectives.h"
#include "rhea/kernels/common/op.h"
#include "rhea/kernels/gemm/gated/launch.h"

namespace rhea::kernels {
namespace {

/// Tensor copies need rows of whole 16 bytes.
Tensor padded_factor(const Tensor& factor) {
  const int64_t missing = round_up(factor.size(1), 8) - factor.size(1);
  const Tensor padded = missing == 0 ? factor.contiguous() : at::constant_pad_nd(factor, {0, missing}).contiguous();
  return is_aligned(padded) ? padded : padded.clone();
}

void run_with_term(const Operand& x, const Operand& weight, const LowRank& term, const Tensor& gate_up,
                   const Tensor& out, Nonlinearity f, bool backward, const OptionalTensor& hidden) {
  const bool is_quantized = x.range.defined();
  const int64_t rows = x.values.size(0), dim = x.values.size(1), width = gate_up.size(1) / 2;
  const int64_t columns = backward ? width : 2 * width;
  const ArgCheck check("gated_matmul");
  check("x", x.values).contiguous();
  check("weight", weight.values).like(x.values).shape({columns, dim});
  const Tensor matrix = backward && !is_quantized ? weight.values.t() : weight.values;
  check("weight", matrix).contiguous();
  check("gate_up", gate_up).beside(x.values).dtype(at::kBFloat16).shape({rows, 2 * width}).contiguous();
  check("left", term.left).like(gate_up).dims(2).shape({rows, term.left.size(1)});
  check("right", term.right).like(gate_up).shape({columns, term.left.size(1)});
  if (hidden) check("hidden", *hidden).like(gate_up).shape({rows, width}).contiguous();
  check.that(fuses_low_rank(x, width, f) && is_aligned(matrix) && is_aligned(gate_up), "no kernel takes these tensors");

  // The epilogue multiplies the whole sum by the operands' units. They are powers of two, so this division is exact.
  const Tensor left = padded_factor(is_quantized ? term.left / (x.range[0] * weight.range[0]) : term.left);
  const Tensor right = padded_factor(term.right);
  const Tensor counter = tile_counter(gate_up);
  const LowRankArgs args{{.x = address(x.values),
                          .weight = address(matrix),
                          .gate_up = address(gate_up),
                          .out = address(out),
                          .rows = static_cast<int>(rows),
                          .dim = static_cast<int>(dim),
                          .width = static_cast<int>(width),
                          .backward = backward,
                          .dtype = Dtype::kBFloat16,
                          .function = f,
                          .hidden = address(hidden),
                          .next_tile = address<int>(counter)},
                         address(left),
                         address(right),
                         static_cast<int>(left.size(1)),
                         address<Float8Range>(x.range),
                         address<Float8Range>(weight.range)};
  RHEA_LAUNCH_ON_HOPPER(gate_up, launch_low_rank_gated_matmul, args);
}

}  // namespace

bool fuses_low_rank(const Operand& x, int64_t width, Nonlinearity f) {
  const bool has_form = x.range.defined() ? f == Nonlinearity::kSilu : x.values.scalar_type() == at::kBFloat16;
  return has_form && x.values.is_contiguous() && suits_gated_kernel(x.values, width, f);
}

GatedProduct gated_matmul(const Operand& x, const Operand& weight, const LowRank& term, Nonlinearity f) {
  const int64_t rows = x.values.size(0), width = weight.values.size(0) / 2;
  const GatedProduct product{term.left.new_empty({rows, 2 * width}), term.left.new_empty({rows, width})};
  run_with_term(x, weight, term, product.gate_up, product.hidden, f, /*backward=*/false, {});
  return product;
}

Tensor gated_matmul_backward(const Operand& grad, const Operand& transposed_down, const LowRank& term,
                             const Tensor& gate_up, Nonlinearity f, const OptionalTensor& hidden) {
  Tensor out = at::empty_like(gate_up);
  run_with_term(grad, transposed_down, term, gate_up, out, f, /*backward=*/true, hidden);
  return out;
}

}  // namespace rhea::kernels
