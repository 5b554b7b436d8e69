#include "rhea/kernels/gemm/float8/float8_matmul.h"

#include "rhea/kernels/common/beside_collectives.h"
#include "rhea/kernels/common/op.h"
#include "rhea/kernels/gemm/dense/own_product.h"
#include "rhea/kernels/gemm/experts/launch.h"
#include "rhea/kernels/gemm/float8/launch.h"
#include "rhea/kernels/gemm/grouped/grouped_matmul.h"

namespace rhea::kernels {
namespace {

using Form = Float8MatmulArgs::Form;

constexpr int64_t kStepRows = 128;  // Of FP8, that one step of the kernel multiplies.

bool has_epilogue(const Operand& x, int64_t width, const Routing& routing) {
  const HiddenUnits& units = routing.units;
  if (!has_hopper_kernels(x.values) || x.values.numel() == 0) return false;
  if (routing.ends.defined()) return units.function == Nonlinearity::kSilu && units.weights && !units.biases;
  return std::min({x.values.size(0), x.values.size(1), width}) >= kStepRows;  // Less would be mostly padding.
}

Tensor widened(const Operand& x, at::ScalarType dtype) { return (x.values.to(dtype) * x.range[0]).contiguous(); }

int64_t rows_of(const Operand& x, const Routing& routing) { return SortedRows{x.values, routing.index}.count(); }

/// Checks what all forms share, fills it in, and launches.
void run(Float8MatmulArgs args, const Tensor& out, const Operand& a, const Operand& b, const Routing& routing) {
  const ArgCheck check("float8_matmul");
  const bool has_matrices = routing.ends.defined() && args.form != Form::kOuter;
  check("a", a.values).beside(out).dtype(at::kFloat8_e4m3fn).dims(2).contiguous();
  check("b", b.values).like(a.values).dims(has_matrices ? 3 : 2);
  check("out", out).dtype(args.is_fp32 ? at::kFloat : at::kBFloat16).contiguous();
  const int64_t depth = a.values.size(1);
  const int64_t rows = rows_of(a, routing);
  check.that(b.values.size(-1) == depth && b.values.stride(-1) == 1 && is_aligned(a.values) && is_aligned(b.values) &&
                 rows % kFloat8Multiple == 0 && args.width % kFloat8Multiple == 0,
             "operands of shapes ", a.values.sizes(), " and ", b.values.sizes(), " do not suit FP8");
  args.groups = 1;
  if (routing.ends.defined()) {
    check("ends", routing.ends)
        .beside(out)
        .dtype(at::kInt)
        .shape({(has_matrices ? b.values : out).size(0)})
        .contiguous();
    check.that((has_matrices ? rows : depth) % kStepRows == 0, "the experts' rows are not a multiple of ", kStepRows);
    args.groups = static_cast<int>(routing.ends.size(0));
  }
  if (routing.index.defined()) {
    check("index", routing.index).beside(out).dtype(at::kLong).dims(1).contiguous();
    check("weights", routing.units.weights.value_or(Tensor())).beside(out).dtype(at::kFloat).shape({rows}).contiguous();
  }
  const Tensor counter = tile_counter(out);
  args.a = address<uint8_t>(a.values);
  args.b = address<uint8_t>(b.values);
  args.a_range = address<Float8Range>(a.range);
  args.b_range = address<Float8Range>(b.range);
  args.rows = static_cast<int>(rows);
  args.depth = static_cast<int>(depth);
  args.b_row_stride = b.values.stride(-2);
  args.b_group_stride = args.groups > 1 && has_matrices ? b.values.stride(0) : b.values.size(-2) * args.b_row_stride;
  args.next_tile = address<int>(counter);
  args.ends = address<int32_t>(routing.ends);
  args.index = address<int64_t>(routing.index);
  args.row_weights = address<float>(routing.units.weights);
  args.out = address(out);
  RHEA_LAUNCH_ON_HOPPER(out, launch_float8_matmul, args);
}

/// The product of the units, without an epilogue.
Tensor plain_product(const Operand& x, const Operand& weight, at::ScalarType dtype, const Routing& routing, bool fast) {
  if (routing.ends.defined())
    return float8_expert_matmul(gather_sorted(x, routing.index, routing.ends, Layouts::kPlain).plain, weight,
                                routing.ends, dtype);
  Tensor out = x.values.new_empty({x.values.size(0), weight.values.size(0)}, dtype);
  float8_matmul_into(out, x, weight, {.fast = fast});
  return out;
}

}  // namespace

int64_t float8_row_alignment(const Tensor& x) { return x.is_cpu() ? kFloat8Multiple : kStepRows; }

bool has_float8_experts(const Tensor& x) { return !x.is_cuda() || has_hopper_kernels(x); }

Float8Units float8_units(const Operand& x, const Operand& weight, const Tensor& hidden_range, at::ScalarType dtype,
                         const Routing& routing) {
  const int64_t width = weight.values.size(-2) / 2;
  if (!has_epilogue(x, width, routing)) {
    const Tensor gate_up = plain_product(x, weight, dtype, routing, /*fast=*/true);
    if (!routing.ends.defined()) return {gate_up, quantized_swiglu(gate_up, hidden_range)};
    return {gate_up,
            quantize_sorted(activate(gate_up, routing.units), routing.ends, hidden_range, Layouts::kPlain).plain};
  }
  const int64_t rows = rows_of(x, routing);
  const Tensor gate_up = x.values.new_empty({rows, 2 * width}, dtype);
  const ArgCheck check("float8_units");
  check("weight", weight.values).contiguous();
  check_quantizable(check, gate_up, hidden_range);
  const Tensor hidden = blank_codes(gate_up, rows, width);
  run({.form = Form::kUnits,
       .width = static_cast<int>(width),
       .codes = {address<uint8_t>(hidden), nullptr, width, address<Float8Range>(hidden_range)}},
      gate_up, x, weight, routing);
  return {gate_up, {hidden, hidden_range}};
}

Float8UnitGradients float8_units_backward(const Operand& grad, const Operand& transposed_down, const Tensor& gate_up,
                                          const Tensor& grad_range, const Tensor& hidden_range,
                                          const Routing& routing) {
  const int64_t rows = rows_of(grad, routing);
  const int64_t width = transposed_down.values.size(-2);
  const ArgCheck check("float8_units_backward");
  check("gate_up", gate_up).shape({rows, 2 * width});
  for (const Tensor& range : {grad_range, hidden_range}) check_quantizable(check, gate_up, range);
  if (!has_epilogue(grad, width, routing)) {
    const Tensor grad_hidden = plain_product(grad, transposed_down, gate_up.scalar_type(), routing, /*fast=*/false);
    if (!routing.ends.defined()) return {quantized_swiglu_backward(grad_hidden, gate_up, grad_range, hidden_range)};
    const HiddenUnitGradients wide = activate_backward(grad_hidden, gate_up, routing.units);
    return {{quantize_sorted(wide.x, routing.ends, grad_range, Layouts::kBoth),
             quantize_sorted(activate(gate_up, routing.units), routing.ends, hidden_range, Layouts::kTransposed)
                 .transposed},
            {routing.units.biases ? wide.x : Tensor(), wide.weights}};
  }
  const Tensor plain = blank_codes(gate_up, rows, 2 * width);
  const Tensor transposed = blank_codes(gate_up, 2 * width, rows);
  const Tensor hidden = blank_codes(gate_up, width, rows);
  const Tensor shares =
      routing.ends.defined() ? gate_up.new_empty({row_weight_shares(width), rows}, at::kFloat) : Tensor();
  run({.form = Form::kUnitsBackward,
       .width = static_cast<int>(width),
       .row_weight_grads = address<float>(shares),
       .codes = {address<uint8_t>(plain), address<uint8_t>(transposed), 2 * width, address<Float8Range>(grad_range)},
       .hidden = {nullptr, address<uint8_t>(hidden), 0, address<Float8Range>(hidden_range)}},
      gate_up, grad, transposed_down, routing);
  return {{{{plain, grad_range}, {transposed, grad_range}}, {hidden, hidden_range}},
          {{}, shares.defined() ? shares.sum(0) : Tensor()}};
}

bool add_float8_matmul_stochastically(const Tensor& sum, const Operand& a, const Operand& b, int64_t seed) {
  constexpr int64_t kDeepest = 8192;  // The error of fast sums grows with the depth.
  if (sum.numel() < kFewestOwnResults || a.values.size(1) > kDeepest || !has_epilogue(a, sum.size(1), {}) ||
      a.values.scalar_type() != at::kFloat8_e4m3fn || !is_aligned(sum)) {
    return false;
  }
  ArgCheck("add_float8_matmul_stochastically")("sum", sum).shape({a.values.size(0), b.values.size(0)});
  run({.form = Form::kAdded, .width = static_cast<int>(sum.size(1)), .seed = static_cast<float>(seed)}, sum, a, b, {});
  return true;
}

Tensor float8_expert_matmul(const Operand& x, const Operand& matrices, const Tensor& ends, at::ScalarType dtype) {
  if (!x.values.is_meta() && !has_hopper_kernels(x.values))
    return grouped_matmul(widened(x, dtype), widened(matrices, dtype).mT(), ends);
  Tensor out = x.values.new_empty({x.values.size(0), matrices.values.size(1)}, dtype);
  if (!out.is_meta())
    run({.form = Form::kRows, .width = static_cast<int>(out.size(1))}, out, x, matrices, {.ends = ends});
  return out;
}

void float8_expert_outer_into(const Tensor& out, const Operand& a, const Operand& b, const Tensor& ends,
                              bool accumulate) {
  const bool is_fp32 = out.scalar_type() == at::kFloat;
  const ArgCheck check("float8_expert_outer_into");
  check("out", out).shape({ends.size(0), a.values.size(0), b.values.size(0)});
  check.that(is_fp32 || !accumulate, "only fp32 can be added to");
  if (out.is_meta()) return;
  if (!has_hopper_kernels(out)) {
    const auto by_rows = [&](const Operand& x) { return widened({x.values.t(), x.range}, out.scalar_type()); };
    return grouped_outer_into(out, by_rows(a), by_rows(b), ends, accumulate);
  }
  run({.form = Form::kOuter, .width = static_cast<int>(out.size(2)), .is_fp32 = is_fp32, .accumulate = accumulate}, out,
      a, b, {.ends = ends});
}

}  // namespace rhea::kernels
