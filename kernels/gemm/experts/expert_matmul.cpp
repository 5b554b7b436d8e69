#include "rhea/kernels/gemm/experts/expert_matmul.h"

#include "rhea/kernels/common/beside_collectives.h"
#include "rhea/kernels/common/op.h"
#include "rhea/kernels/embedding/embedding.h"
#include "rhea/kernels/gemm/experts/launch.h"
#include "rhea/kernels/gemm/grouped/grouped_matmul.h"
#include "rhea/kernels/routing/routing.h"

namespace rhea::kernels {
namespace {

using Form = ExpertMatmulArgs::Form;

bool takes_hopper_kernel(const Tensor& x) { return has_hopper_kernels(x) && x.element_size() == 2; }

bool suits_hopper_kernel(const Tensors& tensors) {
  return takes_hopper_kernel(tensors[0]) && std::ranges::all_of(tensors, [](const Tensor& x) {
           return x.numel() > 0 && x.is_contiguous() && x.size(-1) % 8 == 0 && is_aligned(x);
         });
}

bool has_epilogue(const HiddenUnits& units) {
  return units.function == Nonlinearity::kSilu && units.gated && units.weights && !units.biases;
}

Tensor copy_of(const SortedRows& x) { return x.index.defined() ? kernels::embedding(x.matrix, x.index, 0) : x.matrix; }

/// Checks what all forms share, fills it in, and launches.
void run(ExpertMatmulArgs args, const Tensor& out, const SortedRows& x, const Tensor& weight, const Tensor& ends,
         int64_t width) {
  const ArgCheck check("expert_matmul");
  check("weight", weight).like(x.matrix);
  check("ends", ends).beside(weight).dtype(at::kInt).dims(1).contiguous();
  if (x.index.defined()) check("index", x.index).beside(weight).dtype(at::kLong).dims(1).contiguous();
  check.that(x.count() % kExpertTileRows == 0, "there are ", x.count(), " rows; expected a multiple of ",
             kExpertTileRows);
  const Tensor counter = tile_counter(weight);
  args.dtype = dtype_of(weight);
  args.out = address(out);
  args.x = address(x.matrix);
  args.weight = address(weight);
  args.index = address<int64_t>(x.index);
  args.ends = address<int32_t>(ends);
  args.groups = static_cast<int>(ends.size(0));
  args.rows = static_cast<int>(x.count());
  args.depth = static_cast<int>(x.matrix.size(1));
  args.width = static_cast<int>(width);
  args.next_tile = address<int>(counter);
  RHEA_LAUNCH_ON_HOPPER(out, launch_expert_matmul, args);
}

const float* row_weights_of(const HiddenUnits& units, const SortedRows& x) {
  ArgCheck("expert_units")("weights", units.weights.value_or(Tensor()))
      .beside(x.matrix)
      .dtype(at::kFloat)
      .shape({x.count()})
      .contiguous();
  return address<float>(units.weights);
}

}  // namespace

int64_t expert_row_alignment(const Tensor& x) { return takes_hopper_kernel(x) ? kExpertTileRows : kLeastRowAlignment; }

SortedRows sorted_rows(const Tensor& x, const Tensor& index) {
  return suits_hopper_kernel({x}) ? SortedRows{x, index} : SortedRows{kernels::embedding(x, index, 0)};
}

GatedProduct expert_units(const SortedRows& x, const Tensor& weight, const Tensor& ends, const HiddenUnits& units) {
  const int64_t width = weight.size(1) / 2;
  ArgCheck("expert_units")("weight", weight).shape({ends.size(0), 2 * width, x.matrix.size(1)});
  if (!x.index.defined() || !has_epilogue(units) || width % 8 != 0 || !suits_hopper_kernel({x.matrix, weight})) {
    const Tensor gate_up = expert_matmul(copy_of(x), weight.mT(), ends);
    return {gate_up, activate(gate_up, units)};
  }
  const Tensor gate_up = weight.new_empty({x.count(), 2 * width});
  const Tensor hidden = weight.new_empty({x.count(), width});
  run({.form = Form::kUnits, .gate_up = address(gate_up), .row_weights = row_weights_of(units, x)}, hidden, x, weight,
      ends, width);
  return {gate_up, hidden};
}

HiddenUnitGradients expert_units_backward(const SortedRows& grad, const Tensor& down, const Tensor& gate_up,
                                          const Tensor& ends, const HiddenUnits& units) {
  const int64_t width = gate_up.size(1) / 2;
  const ArgCheck check("expert_units_backward");
  check("down", down).shape({ends.size(0), grad.matrix.size(1), width});
  check("gate_up", gate_up).like(down).shape({grad.count(), 2 * width});
  if (!grad.index.defined() || !has_epilogue(units) || !suits_hopper_kernel({grad.matrix, down, gate_up}))
    return activate_backward(expert_matmul(copy_of(grad), down, ends), gate_up, units);
  const Tensor out = at::empty_like(gate_up);
  const Tensor shares = out.new_empty({row_weight_shares(width), out.size(0)}, at::kFloat);
  run({.form = Form::kUnitsBackward,
       .gate_up = address(gate_up),
       .row_weights = row_weights_of(units, grad),
       .row_weight_grads = address<float>(shares)},
      out, grad, down, ends, width);
  return {out, shares.sum(0)};
}

Tensor expert_matmul(const Tensor& x, const Tensor& matrices, const Tensor& ends) {
  const Tensor stored = matrices.is_contiguous() ? matrices : matrices.mT();
  if (matrices.size(2) % 8 != 0 || !suits_hopper_kernel({x, stored})) return grouped_matmul(x, matrices, ends);
  ArgCheck("expert_matmul")("matrices", matrices).shape({ends.size(0), x.size(1), matrices.size(2)});
  Tensor out = x.new_empty({x.size(0), matrices.size(2)});
  run({.form = matrices.is_contiguous() ? Form::kRows : Form::kRowsByTranspose}, out, {x}, stored, ends, out.size(1));
  return out;
}

void expert_outer_into(const Tensor& out, const SortedRows& a, const SortedRows& b, const Tensor& ends,
                       bool accumulate) {
  const bool is_fp32 = out.scalar_type() == at::kFloat;
  if (a.index.defined() == b.index.defined() || (accumulate && !is_fp32) ||
      !suits_hopper_kernel({a.matrix, b.matrix, out}))
    return grouped_outer_into(out, copy_of(a), copy_of(b), ends, accumulate);
  const ArgCheck check("expert_outer_into");
  check("out", out).beside(a.matrix).shape({ends.size(0), a.matrix.size(1), b.matrix.size(1)});
  if (!is_fp32) check("out", out).like(a.matrix);
  check.that(a.count() == b.count(), "a has ", a.count(), " rows, and b ", b.count());
  // Only the left operand can be gathered, and a^T b is the transpose of b^T a.
  const bool swaps = b.index.defined();
  const Tensor& right = (swaps ? a : b).matrix;
  run({.form = swaps ? Form::kOuterTransposed : Form::kOuter, .is_fp32 = is_fp32, .accumulate = accumulate}, out,
      swaps ? b : a, right, ends, right.size(1));
}

}  // namespace rhea::kernels
