#include "rhea/kernels/gemm/low_rank/low_rank.h"

#include "rhea/kernels/common/beside_collectives.h"
#include "rhea/kernels/common/op.h"
#include "rhea/kernels/gemm/dense/matmul.h"
#include "rhea/kernels/gemm/dense/own_product.h"
#include "rhea/kernels/gemm/low_rank/launch.h"

namespace rhea::kernels {
namespace {

/// Tensor copies need rows of whole 16 bytes.
Tensor padded_factor(const Tensor& factor) {
  const int64_t missing = round_up(factor.size(1), 8) - factor.size(1);
  const Tensor padded = missing == 0 ? factor.contiguous() : at::constant_pad_nd(factor, {0, missing}).contiguous();
  return is_aligned(padded) ? padded : padded.clone();
}

bool suits_term(const Operand& x, const Operand& weight, int64_t width, Nonlinearity f = Nonlinearity::kSilu) {
  const bool has_form = x.range.defined() ? f == Nonlinearity::kSilu : x.values.scalar_type() == at::kBFloat16;
  return has_form && x.values.is_contiguous() && suits_gated_kernel(x.values, width, f) && is_aligned(weight.values);
}

/// `args` has the results, and says which product it is.
void run_with_term(GatedMatmulArgs args, const Operand& x, const Operand& weight, const LowRank& term) {
  const bool is_quantized = x.range.defined();
  const int64_t rows = x.values.size(0), dim = x.values.size(1), columns = weight.values.size(0);
  const ArgCheck check("matmul_plus");
  check("weight", weight.values).like(x.values).shape({columns, dim});
  check("weight", args.backward && !is_quantized ? weight.values.t() : weight.values).contiguous();
  check("left", term.left).beside(x.values).dtype(at::kBFloat16).dims(2).shape({rows, term.left.size(1)});
  check("right", term.right).like(term.left).shape({columns, term.left.size(1)});

  // The epilogue multiplies the whole sum by the operands' units. They are powers of two, so this division is exact.
  const Tensor left = padded_factor(is_quantized ? term.left / (x.range[0] * weight.range[0]) : term.left);
  const Tensor right = padded_factor(term.right);
  const Tensor counter = tile_counter(left);
  args.x = address(x.values);
  args.weight = address(weight.values);
  args.rows = static_cast<int>(rows);
  args.dim = static_cast<int>(dim);
  args.next_tile = address<int>(counter);
  const LowRankArgs all{args,
                        address(left),
                        address(right),
                        static_cast<int>(left.size(1)),
                        address<Float8Range>(x.range),
                        address<Float8Range>(weight.range)};
  RHEA_LAUNCH_ON_HOPPER(left, launch_low_rank_matmul, all);
}

bool has_one_pass(const LowRank& gradients, const Tensor& grad, const LowRank& term) {
  const int64_t rank = term.left.size(1);
  const auto has_aligned_rows = [](const Tensor& x) { return x.stride(1) == 1 && is_aligned(x); };
  return major_capability_of(grad) >= 8 && grad.scalar_type() == at::kBFloat16 && grad.numel() > 0 &&
         (rank == 8 || rank == 16 || rank == 32) && grad.size(1) % 8 == 0 &&
         std::ranges::all_of(Tensors{grad, term.left, gradients.left, gradients.right}, has_aligned_rows);
}

}  // namespace

OptionalTensor matmul_plus(const Operand& x, const Operand& weight, const LowRank& term) {
  const int64_t rows = x.values.size(0), width = weight.values.size(0);
  if (rows * width < kFewestOwnResults || !suits_term(x, weight, width)) return std::nullopt;
  Tensor out = term.left.new_empty({rows, width});
  run_with_term({.out = address(out), .width = static_cast<int>(width), .backward = !weight.values.is_contiguous()}, x,
                weight, term);
  return out;
}

std::optional<GatedProduct> gated_matmul_plus(const Operand& x, const Operand& weight, const LowRank& term,
                                              Nonlinearity f) {
  const int64_t rows = x.values.size(0), width = weight.values.size(0) / 2;
  if (!suits_term(x, weight, width, f)) return std::nullopt;
  GatedProduct product{term.left.new_empty({rows, 2 * width}), term.left.new_empty({rows, width})};
  run_with_term({.gate_up = address(product.gate_up),
                 .out = address(product.hidden),
                 .width = static_cast<int>(width),
                 .function = f},
                x, weight, term);
  return product;
}

OptionalTensor gated_matmul_backward_plus(const Operand& grad, const Operand& transposed_down, const LowRank& term,
                                          const Tensor& gate_up, Nonlinearity f, const OptionalTensor& hidden) {
  const int64_t rows = grad.values.size(0), width = transposed_down.values.size(0);
  if (!suits_term(grad, transposed_down, width, f) || !is_aligned(gate_up)) return std::nullopt;
  const ArgCheck check("gated_matmul_backward_plus");
  check("gate_up", gate_up).like(term.left).shape({rows, 2 * width}).contiguous();
  if (hidden) check("hidden", *hidden).like(gate_up).shape({rows, width}).contiguous();
  Tensor out = at::empty_like(gate_up);
  run_with_term({.gate_up = address(gate_up),
                 .out = address(out),
                 .width = static_cast<int>(width),
                 .backward = true,
                 .function = f,
                 .hidden = address(hidden)},
                grad, transposed_down, term);
  return out;
}

void low_rank_gradients_into(const LowRank& gradients, const Tensor& grad, const LowRank& term, double scale) {
  const ArgCheck check("low_rank_gradients_into");
  check("grad", grad).floating().dims(2);
  const int64_t rows = grad.size(0), columns = grad.size(1), rank = term.left.size(-1);
  for (const Tensor& left : {term.left, gradients.left}) check("left", left).like(grad).shape({rows, rank});
  check("right", term.right).like(grad).shape({columns, rank}).contiguous();
  check("right", gradients.right).beside(grad).dtype(at::kFloat).shape({columns, rank}).contiguous();
  if (!has_one_pass(gradients, grad, term)) {
    matmul_into(gradients.left, grad, term.right * scale);
    matmul_into(gradients.right, grad.t(), term.left * scale);
    return;
  }
  constexpr int64_t kBlocks = 264, kFewestRows = 128;  // Two blocks fill each of an H100's multiprocessors.
  const int64_t across = ceil_div(columns, kLowRankColumns);
  const int64_t rows_per_block =
      std::max(round_up(ceil_div(rows, std::max<int64_t>(kBlocks / across, 1)), 16), kFewestRows);
  const Tensor left_shares = gradients.right.new_empty({across, rows, rank});
  const Tensor right_shares = gradients.right.new_empty({ceil_div(rows, rows_per_block), columns, rank});
  const LowRankGradientArgs args{.grad = address(grad),
                                 .left = address(term.left),
                                 .right = address(term.right),
                                 .grad_left = address(gradients.left),
                                 .grad_right = address<float>(gradients.right),
                                 .left_shares = address<float>(left_shares),
                                 .right_shares = address<float>(right_shares),
                                 .grad_stride = grad.stride(0),
                                 .left_stride = term.left.stride(0),
                                 .grad_left_stride = gradients.left.stride(0),
                                 .rows = static_cast<int>(rows),
                                 .columns = static_cast<int>(columns),
                                 .rank = static_cast<int>(rank),
                                 .rows_per_block = static_cast<int>(rows_per_block),
                                 .scale = static_cast<float>(scale)};
  RHEA_LAUNCH(grad, launch_low_rank_gradients, args);
}

}  // namespace rhea::kernels
