#include "rhea/kernels/float8/float8.h"

#include "rhea/kernels/activation/activation.h"
#include "rhea/kernels/common/op.h"
#include "rhea/kernels/embedding/embedding.h"
#include "rhea/kernels/float8/launch.h"
#include "rhea/kernels/gemm/dense/cublas_lt.h"
#include "rhea/kernels/rms_norm/rms_norm.h"

namespace rhea::kernels {
namespace {

using Pair = std::tuple<Tensor, Tensor>;
using Source = QuantizeArgs::Source;

constexpr float kLargestE5m2 = 57'344;

/// cuBLASLt takes FP8 in any layout on compute capability 10, but not on 8.9, 9 or 12.
bool reads_either_way(const Tensor& x) { return x.is_cpu() || major_capability_of(x) == 10; }

Pair in_layouts(const Tensor& codes, bool plain, bool transposed) {
  return {plain ? codes : Tensor(), transposed ? codes.t().contiguous() : Tensor()};
}

Pair quantize_twin(const Tensor& x, const Tensor& range, bool plain, bool transposed, bool e5m2 = false) {
  const Tensor wide = x.to(at::kFloat);
  if (x.numel() > 0) range[1].clamp_min_(wide.abs().nan_to_num(0, INFINITY).amax());
  const float largest = e5m2 ? kLargestE5m2 : kLargestFloat8;
  const Tensor codes = (wide / range[0] * (largest / kLargestFloat8)).clamp(-largest, largest);
  return in_layouts(codes.to(e5m2 ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn), plain, transposed);
}

void check_sides(const ArgCheck& check, const Tensor& x, bool transposed) {
  check.that((!transposed || x.size(0) % kFloat8Multiple == 0) && x.size(1) % kFloat8Multiple == 0 && is_aligned(x),
             "a matrix of shape ", x.sizes(), " is not aligned, or its sides are not multiples of ", kFloat8Multiple);
}

const int32_t* last_of(const ArgCheck& check, const OptionalTensor& ends, const Tensor& x) {
  if (!ends) return nullptr;
  check("ends", *ends).beside(x).dtype(at::kInt).dims(1).contiguous();
  return x.is_meta() ? nullptr : address<int32_t>(ends) + ends->size(0) - 1;
}

Tensor blank(const Tensor& like, int64_t rows, int64_t columns, bool wanted) {
  return wanted ? blank_codes(like, rows, columns) : Tensor();
}

Float8Target target(const Tensor& plain, const Tensor& transposed, const Tensor& range) {
  return {address<uint8_t>(plain), address<uint8_t>(transposed), plain.defined() ? plain.stride(0) : 0,
          address<Float8Range>(range)};
}

void run(const Tensor& x, const QuantizeArgs& args) {
  if (x.is_cuda()) RHEA_LAUNCH(x, launch_quantize, args);
}

Pair cast(const Tensor& x, const Tensor& range, bool plain, bool transposed, const OptionalTensor& ends, bool e5m2) {
  const ArgCheck check("quantize");
  check_quantizable(check, x, range, transposed);
  const int32_t* end = last_of(check, ends, x);
  if (x.is_cpu()) {
    const Tensor used = end != nullptr ? at::constant_pad_nd(x.slice(0, 0, *end), {0, 0, 0, x.size(0) - *end}) : x;
    return quantize_twin(used, range, plain, transposed, e5m2);
  }
  const auto typed = [&](const Tensor& codes) {
    return e5m2 && codes.defined() ? codes.view(at::kFloat8_e5m2) : codes;
  };
  const Tensor rows = blank(x, x.size(0), x.size(1), plain);
  const Tensor columns = blank(x, x.size(1), x.size(0), transposed);
  run(x, {.source = e5m2 ? Source::kPlainToE5m2 : Source::kPlain,
          .rows = x.size(0),
          .columns = x.size(1),
          .x = address(x),
          .targets = {target(rows, columns, range)},
          .end = end});
  return {typed(rows), typed(columns)};
}

Pair moved(const Tensor& codes, const OptionalTensor& index, const OptionalTensor& ends, bool plain, bool transposed) {
  const ArgCheck check("move_float8");
  check("codes", codes).dtype(at::kFloat8_e4m3fn).dims(2).contiguous();
  if (index) check("index", *index).beside(codes).dtype(at::kLong).dims(1).contiguous();
  const int64_t count = index.value_or(codes).size(0);
  check_sides(check, codes, /*transposed=*/false);
  check.that(count % kFloat8Multiple == 0, "there are ", count, " rows; expected a multiple of ", kFloat8Multiple);
  const int32_t* end = last_of(check, ends, codes);
  if (codes.is_cpu())
    return in_layouts(index ? kernels::embedding(codes.to(at::kFloat), *index, 0).to(codes.dtype()) : codes, plain,
                      transposed);
  const Tensor rows = blank(codes, count, codes.size(1), plain);
  const Tensor columns = blank(codes, codes.size(1), count, transposed);
  run(codes, {.source = Source::kCodes,
              .rows = count,
              .columns = codes.size(1),
              .x = address(codes),
              .targets = {target(rows, columns, {})},
              .index = address<int64_t>(index),
              .end = end});
  return {rows, columns};
}

bool has_plain(Layouts layouts) { return layouts != Layouts::kTransposed; }
bool has_transposed(Layouts layouts) { return layouts != Layouts::kPlain; }

Operands with_range(const Pair& codes, const Tensor& range) {
  return {{std::get<0>(codes), range}, {std::get<1>(codes), range}};
}

Pair cast_to(Layouts layouts, const Tensor& x, const Tensor& range, const OptionalTensor& ends, bool e5m2) {
  const bool views = reads_either_way(x);
  const auto [plain, transposed] = call<cast>("rhea::quantize", x, range, has_plain(layouts) || views,
                                              has_transposed(layouts) && !views, ends, e5m2);
  return {has_plain(layouts) ? plain : Tensor(), has_transposed(layouts) && views ? plain.t() : transposed};
}

Tensor normed(const Tensor& sum, const Tensor& inverse_rms, const Tensor& weight, const Tensor& range) {
  const ArgCheck check("transposed_rms_norm");
  check_quantizable(check, sum, range);
  check("inverse_rms", inverse_rms).like(range).shape({sum.size(0)}).contiguous();
  check("weight", weight).like(sum).shape({sum.size(1)}).contiguous();
  if (sum.is_cpu()) return std::get<1>(quantize_twin(sum * inverse_rms.unsqueeze(1) * weight, range, false, true));
  check.that(is_aligned(weight), "weight is not aligned");
  Tensor out = blank_codes(sum, sum.size(1), sum.size(0));
  run(sum, {Source::kNormed,
            sum.size(0),
            sum.size(1),
            address(sum),
            address(weight),
            address<float>(inverse_rms),
            {target({}, out, range)}});
  return out;
}

Tensor gated(const Tensor& gate_up, const Tensor& range) {
  const ArgCheck check("quantized_swiglu");
  check_quantizable(check, gate_up, range);
  if (gate_up.is_cpu()) return std::get<0>(quantize_twin(activate(gate_up.to(at::kFloat), {}), range, true, false));
  Tensor out = blank_codes(gate_up, gate_up.size(0), gate_up.size(1) / 2);
  run(out, {Source::kSwiglu, out.size(0), out.size(1), address(gate_up), nullptr, nullptr, {target(out, {}, range)}});
  return out;
}

std::tuple<Tensor, Tensor, Tensor> gated_backward(const Tensor& grad, const Tensor& gate_up, const Tensor& grad_range,
                                                  const Tensor& hidden_range, bool transposes) {
  const ArgCheck check("quantized_swiglu_backward");
  check_quantizable(check, gate_up, grad_range);
  check_quantizable(check, grad, hidden_range);
  const int64_t rows = grad.size(0);
  const int64_t width = grad.size(1);
  check("gate_up", gate_up).like(grad).shape({rows, 2 * width});
  if (grad.is_cpu()) {
    const Tensor wide = gate_up.to(at::kFloat);
    const auto [plain, transposed] =
        quantize_twin(activate_backward(grad.to(at::kFloat), wide, {}).x, grad_range, true, transposes);
    return {plain, transposed, std::get<1>(quantize_twin(activate(wide, {}), hidden_range, false, true))};
  }
  const Tensor plain = blank_codes(grad, rows, 2 * width);
  const Tensor transposed = blank(grad, 2 * width, rows, transposes);
  const Tensor hidden = blank_codes(grad, width, rows);
  const Float8Target ups =
      target(plain.slice(1, width), transposes ? transposed.slice(0, width) : Tensor(), grad_range);
  run(grad, {Source::kSwigluBackward,
             rows,
             width,
             address(gate_up),
             address(grad),
             nullptr,
             {target(plain, transposed, grad_range), ups, target({}, hidden, hidden_range)}});
  return {plain, transposed, hidden};
}

void product(const Tensor& out, const Tensor& a, const Tensor& a_range, const Tensor& b, const Tensor& b_range,
             const OptionalTensor& bias, bool accumulate, bool fast) {
  const ArgCheck check("float8_matmul_into");
  if (a.scalar_type() != at::kFloat8_e5m2) check("a", a).dtype(at::kFloat8_e4m3fn);
  check("a", a).dims(2);
  check("b", b).beside(a).dtype(at::kFloat8_e4m3fn).dims(2).shape({b.size(0), a.size(1)});
  for (const auto& [name, x] : {std::pair{"a", a}, {"b", b}})
    check(name, reads_either_way(x) && x.stride(0) == 1 ? x.t() : x).contiguous();
  check("out", out).floating().beside(a).shape({a.size(0), b.size(0)}).contiguous();
  if (bias) check("bias", *bias).like(out).shape({b.size(0)}).contiguous();
  if (out.is_cuda()) run_on_cublas_lt({out, a, b.t(), bias, accumulate, a_range, b_range, fast});
  if (!out.is_cpu()) return;
  const Tensor sum = a.to(at::kFloat).mm(b.to(at::kFloat).t()) * (a_range[0] * b_range[0]);
  if (bias) sum.add_(*bias);
  out.copy_(accumulate ? sum + out : sum);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<cast>(library,
               "quantize(Tensor x, Tensor(a!) range, bool plain, bool transposed, Tensor? ends=None, bool e5m2=False) "
               "-> (Tensor, Tensor)");
  define<moved>(
      library,
      "move_float8(Tensor codes, Tensor? index, Tensor? ends, bool plain, bool transposed) -> (Tensor, Tensor)");
  define<normed>(library,
                 "transposed_rms_norm(Tensor sum, Tensor inverse_rms, Tensor weight, Tensor(a!) range) -> Tensor");
  define<gated>(library, "quantized_swiglu(Tensor gate_up, Tensor(a!) range) -> Tensor");
  define<gated_backward>(library,
                         "quantized_swiglu_backward(Tensor grad, Tensor gate_up, Tensor(a!) grad_range, "
                         "Tensor(b!) hidden_range, bool transposes=True) -> (Tensor, Tensor, Tensor)");
  define<product>(library,
                  "float8_matmul_into(Tensor(a!) out, Tensor a, Tensor a_range, Tensor b, Tensor b_range, "
                  "Tensor? bias, bool accumulate, bool fast) -> ()");
}

void check_quantizable(const ArgCheck& check, const Tensor& x, const Tensor& range, bool transposed) {
  check("x", x).floating().dims(2).contiguous();
  if (x.is_cuda()) check("x", x).dtype(at::kBFloat16);
  check_sides(check, x, transposed);
  check("range", range).beside(x).dtype(at::kFloat).shape({4}).contiguous();
}

Tensor blank_codes(const Tensor& like, int64_t rows, int64_t columns) {
  return like.new_empty({rows, columns}, at::kFloat8_e4m3fn);
}

Operands quantize(const Tensor& x, const Tensor& range, Layouts layouts) {
  return with_range(cast_to(layouts, x, range, std::nullopt, /*e5m2=*/false), range);
}

Operands quantize_sorted(const Tensor& x, const Tensor& ends, const Tensor& range, Layouts layouts) {
  return with_range(cast_to(layouts, x, range, ends, /*e5m2=*/false), range);
}

Operands quantize_to_e5m2(const Tensor& x, const Tensor& range) {
  const Pair codes = cast_to(Layouts::kBoth, x, range, std::nullopt, /*e5m2=*/true);
  return with_range(codes, range * (kLargestFloat8 / kLargestE5m2));
}

Operands gather_sorted(const Operand& x, const Tensor& index, const Tensor& ends, Layouts layouts) {
  return with_range(call<moved>("rhea::move_float8", x.values, OptionalTensor(index), OptionalTensor(ends),
                                has_plain(layouts), has_transposed(layouts)),
                    x.range);
}

Operand transposed_float8(const Operand& x) {
  if (reads_either_way(x.values)) return {x.values.t(), x.range};
  return with_range(call<moved>("rhea::move_float8", x.values, OptionalTensor(), OptionalTensor(), false, true),
                    x.range)
      .transposed;
}

void requantize(const std::vector<Operand>& codes, const Tensors& weights, bool only_new_units) {
  const ArgCheck check("requantize");
  check.that(codes.size() == weights.size(), codes.size(), " codes do not match ", weights.size(), " weights");
  std::vector<CodesSlot> slots;
  for (size_t i = 0; i < codes.size(); ++i) {
    const Tensor &values = codes[i].values, &range = codes[i].range;
    if (values.numel() == 0) continue;
    check_quantizable(check, weights[i].flatten(0, -2), range, /*transposed=*/false);
    check("codes", values).beside(range).dtype(at::kFloat8_e4m3fn).shape(weights[i].sizes()).contiguous();
    if (values.is_cuda())
      slots.push_back({address(weights[i]), address<uint8_t>(values), address<Float8Range>(range), values.numel()});
    if (values.is_cpu() && (!only_new_units || address<Float8Range>(range)->is_new != 0))
      values.copy_(std::get<0>(quantize_twin(weights[i], range, true, false)));
  }
  if (!slots.empty()) RHEA_LAUNCH(weights[0], launch_requantize, slots, only_new_units);
}

Operand transposed_rms_norm(const Tensor& sum, const Tensor& inverse_rms, const Tensor& weight, const Tensor& range) {
  return {call<normed>("rhea::transposed_rms_norm", sum, inverse_rms, weight, range), range};
}

Operand quantized_swiglu(const Tensor& gate_up, const Tensor& range) {
  return {call<gated>("rhea::quantized_swiglu", gate_up, range), range};
}

QuantizedSwigluGradient quantized_swiglu_backward(const Tensor& grad, const Tensor& gate_up, const Tensor& grad_range,
                                                  const Tensor& hidden_range) {
  const bool views = reads_either_way(grad);
  const auto [plain, transposed, hidden] =
      call<gated_backward>("rhea::quantized_swiglu_backward", grad, gate_up, grad_range, hidden_range, !views);
  return {with_range({plain, views ? plain.t() : transposed}, grad_range), {hidden, hidden_range}};
}

void float8_matmul_into(const Tensor& out, const Operand& a, const Operand& b, const Float8Sum& sum) {
  call<product>("rhea::float8_matmul_into", out, a.values, a.range, b.values, b.range, sum.bias, sum.accumulate,
                sum.fast);
}

}  // namespace rhea::kernels
