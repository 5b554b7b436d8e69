#include "rhea/kernels/float8/float8.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/float8/launch.h"
#include "rhea/kernels/matmul/cublas_lt.h"
#include "rhea/kernels/swiglu/swiglu.h"

namespace rhea::kernels {
namespace {

using Pair = std::tuple<Tensor, Tensor>;
using Source = QuantizeArgs::Source;

Pair quantize_twin(const Tensor& x, const Tensor& range, bool plain, bool transposed) {
  const Tensor wide = x.to(at::kFloat);
  range[1].clamp_min_(wide.abs().nan_to_num(0, INFINITY).amax());
  const Tensor codes = (wide / range[0]).clamp(-kLargestFloat8, kLargestFloat8).to(at::kFloat8_e4m3fn);
  return {plain ? codes : Tensor(), transposed ? codes.t().contiguous() : Tensor()};
}

void check_sides(const ArgCheck& check, const Tensor& x) {
  check.that(x.numel() > 0 && x.size(0) % kFloat8Multiple == 0 && x.size(1) % kFloat8Multiple == 0 && is_aligned(x),
             "a matrix of shape ", x.sizes(), " is not aligned, or its sides are not multiples of ", kFloat8Multiple);
}

Tensor blank(const Tensor& like, int64_t rows, int64_t columns, bool wanted = true) {
  return wanted ? like.new_empty({rows, columns}, at::kFloat8_e4m3fn) : Tensor();
}

Float8Target target(const Tensor& plain, const Tensor& transposed, const Tensor& range) {
  return {address<uint8_t>(plain), address<uint8_t>(transposed), plain.defined() ? plain.stride(0) : 0,
          address<Float8Range>(range)};
}

void run(const Tensor& x, const QuantizeArgs& args) {
  if (x.is_cuda()) RHEA_LAUNCH(x, launch_quantize, args);
}

Pair cast(const Tensor& x, const Tensor& range, bool plain, bool transposed) {
  check_quantizable(ArgCheck("quantize"), x, range);
  if (x.is_cpu()) return quantize_twin(x, range, plain, transposed);
  const Tensor rows = blank(x, x.size(0), x.size(1), plain);
  const Tensor columns = blank(x, x.size(1), x.size(0), transposed);
  run(x, {Source::kPlain, x.size(0), x.size(1), address(x), nullptr, nullptr, {target(rows, columns, range)}});
  return {rows, columns};
}

Tensor transposed_codes(const Tensor& codes) {
  const ArgCheck check("transposed_float8");
  check("codes", codes).dtype(at::kFloat8_e4m3fn).dims(2).contiguous();
  check_sides(check, codes);
  if (codes.is_cpu()) return codes.t().contiguous();
  Tensor out = blank(codes, codes.size(1), codes.size(0));
  const Tensor unit_range = codes.new_ones({4}, at::kFloat);  // With the unit 1, each code becomes itself.
  run(codes,
      {Source::kCodes, codes.size(0), codes.size(1), address(codes), nullptr, nullptr, {target({}, out, unit_range)}});
  return out;
}

Tensor normed(const Tensor& sum, const Tensor& inverse_rms, const Tensor& weight, const Tensor& range) {
  const ArgCheck check("transposed_rms_norm");
  check_quantizable(check, sum, range);
  check("inverse_rms", inverse_rms).like(range).shape({sum.size(0)}).contiguous();
  check("weight", weight).like(sum).shape({sum.size(1)}).contiguous();
  if (sum.is_cpu()) return std::get<1>(quantize_twin(sum * inverse_rms.unsqueeze(1) * weight, range, false, true));
  check.that(is_aligned(weight), "weight is not aligned");
  Tensor out = blank(sum, sum.size(1), sum.size(0));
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
  if (gate_up.is_cpu()) return std::get<0>(quantize_twin(swiglu(gate_up.to(at::kFloat)), range, true, false));
  Tensor out = blank(gate_up, gate_up.size(0), gate_up.size(1) / 2);
  run(out, {Source::kSwiglu, out.size(0), out.size(1), address(gate_up), nullptr, nullptr, {target(out, {}, range)}});
  return out;
}

std::tuple<Tensor, Tensor, Tensor> gated_backward(const Tensor& grad, const Tensor& gate_up, const Tensor& grad_range,
                                                  const Tensor& hidden_range) {
  const ArgCheck check("quantized_swiglu_backward");
  check_quantizable(check, gate_up, grad_range);
  check_quantizable(check, grad, hidden_range);
  const int64_t rows = grad.size(0);
  const int64_t width = grad.size(1);
  check("gate_up", gate_up).like(grad).shape({rows, 2 * width});
  if (grad.is_cpu()) {
    const Tensor wide = gate_up.to(at::kFloat);
    const auto [plain, transposed] = quantize_twin(swiglu_backward(grad.to(at::kFloat), wide), grad_range, true, true);
    return {plain, transposed, std::get<1>(quantize_twin(swiglu(wide), hidden_range, false, true))};
  }
  const Tensor plain = blank(grad, rows, 2 * width);
  const Tensor transposed = blank(grad, 2 * width, rows);
  const Tensor hidden = blank(grad, width, rows);
  run(grad,
      {Source::kSwigluBackward,
       rows,
       width,
       address(gate_up),
       address(grad),
       nullptr,
       {target(plain, transposed, grad_range), target(plain.slice(1, width), transposed.slice(0, width), grad_range),
        target({}, hidden, hidden_range)}});
  return {plain, transposed, hidden};
}

void product(const Tensor& out, const Tensor& a, const Tensor& a_range, const Tensor& b, const Tensor& b_range,
             const OptionalTensor& bias, bool accumulate, bool fast) {
  const ArgCheck check("float8_matmul_into");
  check("a", a).dtype(at::kFloat8_e4m3fn).dims(2).contiguous();
  check("b", b).like(a).dims(2).shape({b.size(0), a.size(1)}).contiguous();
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
  define<cast>(library, "quantize(Tensor x, Tensor(a!) range, bool plain, bool transposed) -> (Tensor, Tensor)");
  define<transposed_codes>(library, "transposed_float8(Tensor codes) -> Tensor");
  define<normed>(library,
                 "transposed_rms_norm(Tensor sum, Tensor inverse_rms, Tensor weight, Tensor(a!) range) -> Tensor");
  define<gated>(library, "quantized_swiglu(Tensor gate_up, Tensor(a!) range) -> Tensor");
  define<gated_backward>(library,
                         "quantized_swiglu_backward(Tensor grad, Tensor gate_up, Tensor(a!) grad_range, "
                         "Tensor(b!) hidden_range) -> (Tensor, Tensor, Tensor)");
  define<product>(library,
                  "float8_matmul_into(Tensor(a!) out, Tensor a, Tensor a_range, Tensor b, Tensor b_range, "
                  "Tensor? bias, bool accumulate, bool fast) -> ()");
}

void check_quantizable(const ArgCheck& check, const Tensor& x, const Tensor& range) {
  check("x", x).floating().dims(2).contiguous();
  if (x.is_cuda()) check("x", x).dtype(at::kBFloat16);
  check_sides(check, x);
  check("range", range).beside(x).dtype(at::kFloat).shape({4}).contiguous();
}

Quantized quantize(const Tensor& x, const Tensor& range, Layouts layouts) {
  const auto [plain, transposed] =
      call<cast>("rhea::quantize", x, range, layouts != Layouts::kTransposed, layouts != Layouts::kPlain);
  return {{plain, range}, {transposed, range}};
}

Float8 transposed_float8(const Float8& x) {
  return {call<transposed_codes>("rhea::transposed_float8", x.values), x.range};
}

Float8 transposed_rms_norm(const Tensor& sum, const Tensor& inverse_rms, const Tensor& weight, const Tensor& range) {
  return {call<normed>("rhea::transposed_rms_norm", sum, inverse_rms, weight, range), range};
}

Float8 quantized_swiglu(const Tensor& gate_up, const Tensor& range) {
  return {call<gated>("rhea::quantized_swiglu", gate_up, range), range};
}

QuantizedSwigluGradient quantized_swiglu_backward(const Tensor& grad, const Tensor& gate_up, const Tensor& grad_range,
                                                  const Tensor& hidden_range) {
  const auto [plain, transposed, hidden] =
      call<gated_backward>("rhea::quantized_swiglu_backward", grad, gate_up, grad_range, hidden_range);
  return {{{plain, grad_range}, {transposed, grad_range}}, {hidden, hidden_range}};
}

void float8_matmul_into(const Tensor& out, const Float8& a, const Float8& b, const Float8Sum& sum) {
  call<product>("rhea::float8_matmul_into", out, a.values, a.range, b.values, b.range, sum.bias, sum.accumulate,
                sum.fast);
}

}  // namespace rhea::kernels
