#include "rhea/kernels/activation/activation.h"

#include "rhea/kernels/activation/launch.h"
#include "rhea/kernels/common/op.h"
#include "rhea/kernels/embedding/embedding.h"

namespace rhea::kernels {
namespace {

/// The plain twin, in fp32. A unit's value is f * up.
struct TwinUnits {
  TwinUnits(const Tensor& x, const HiddenUnits& units) : function(units.function) {
    Tensor wide = x.to(at::kFloat);
    if (units.biases && units.bias_rows) wide = wide + kernels::embedding(*units.biases, *units.bias_rows, 0);
    const Tensors halves = units.gated ? wide.tensor_split(2, 1) : Tensors{wide, wide.new_ones({})};
    gate = halves[0];
    given_up = halves[1];
    up = function == Nonlinearity::kClampedSilu ? given_up.clamp(-kClampedLimit, kClampedLimit) + 1 : given_up;
  }

  Tensor f() const {
    if (function == Nonlinearity::kSilu) return at::silu(gate);
    if (function == Nonlinearity::kRelu) return gate.relu();
    if (function == Nonlinearity::kReluSquared) return gate.relu().square();
    if (function == Nonlinearity::kClampedSilu)
      return at::silu(kClampedSlope * gate.clamp_max(kClampedLimit)) / kClampedSlope;
    return at::gelu(gate, approximation());
  }

  Tensor grad_gate(const Tensor& grad) const {
    if (function == Nonlinearity::kSilu) return at::silu_backward(grad * up, gate);
    if (function == Nonlinearity::kRelu) return grad * up * (gate > 0);
    if (function == Nonlinearity::kReluSquared) return grad * up * 2 * gate.relu();
    if (function == Nonlinearity::kClampedSilu)
      return at::silu_backward(grad * up, kClampedSlope * gate) * (gate <= kClampedLimit);
    return at::gelu_backward(grad * up, gate, approximation());
  }

  Tensor grad_up(const Tensor& grad) const {
    return function == Nonlinearity::kClampedSilu ? grad * f() * (given_up.abs() <= kClampedLimit) : grad * f();
  }

  const char* approximation() const { return function == Nonlinearity::kGeluTanh ? "tanh" : "none"; }

  Nonlinearity function;
  Tensor gate, given_up, up;
};

ActivationArgs checked_args(const ArgCheck& check, const Tensor& x, const HiddenUnits& u) {
  check("x", x).floating().dims(2).contiguous();
  check.that(!u.gated || x.size(1) % 2 == 0, "x has an odd width, ", x.size(1));
  check.that(u.gated || u.function != Nonlinearity::kClampedSilu, "the clamped SiLU needs gated units");
  check.that(u.biases.has_value() == u.bias_rows.has_value(), "biases and bias_rows go together");
  if (u.weights) check("weights", *u.weights).beside(x).dtype(at::kFloat).shape({x.size(0)}).contiguous();
  if (u.biases) check("biases", *u.biases).like(x).dims(2).shape({u.biases->size(0), x.size(1)}).contiguous();
  if (u.bias_rows) check("bias_rows", *u.bias_rows).beside(x).dtype(at::kLong).shape({x.size(0)}).contiguous();
  return {.x = address(x),
          .weights = address<float>(u.weights),
          .biases = address(u.biases),
          .bias_rows = address<int64_t>(u.bias_rows),
          .rows = x.size(0),
          .units = u.gated ? x.size(1) / 2 : x.size(1),
          .bias_count = u.biases ? u.biases->size(0) : 0,
          .function = u.function,
          .gated = u.gated,
          .dtype = dtype_of(x)};
}

Tensor weighted(const Tensor& x, const OptionalTensor& weights) { return weights ? x * weights->unsqueeze(1) : x; }

Tensor forward(const Tensor& x, int64_t function, bool gated, const OptionalTensor& weights,
               const OptionalTensor& biases, const OptionalTensor& bias_rows) {
  const HiddenUnits units{static_cast<Nonlinearity>(function), gated, weights, biases, bias_rows};
  ActivationArgs args = checked_args(ArgCheck("activate"), x, units);
  if (x.is_cpu()) {
    const TwinUnits twin(x, units);
    return weighted(twin.f() * twin.up, weights).to(x.dtype());
  }
  Tensor out = x.new_empty({args.rows, args.units});
  args.out = address(out);
  if (out.is_cuda()) RHEA_LAUNCH(out, launch_activation, args);
  return out;
}

std::tuple<Tensor, Tensor> backward(const Tensor& grad, const Tensor& x, int64_t function, bool gated,
                                    const OptionalTensor& weights, const OptionalTensor& biases,
                                    const OptionalTensor& bias_rows) {
  const HiddenUnits units{static_cast<Nonlinearity>(function), gated, weights, biases, bias_rows};
  const ArgCheck check("activate_backward");
  ActivationArgs args = checked_args(check, x, units);
  check("grad", grad).like(x).shape({args.rows, args.units}).contiguous();
  if (x.is_cpu()) {
    const TwinUnits twin(x, units);
    const Tensor wide = weighted(grad.to(at::kFloat), weights);
    const Tensor grad_x = gated ? at::cat({twin.grad_gate(wide), twin.grad_up(wide)}, 1) : twin.grad_gate(wide);
    return {grad_x.to(x.dtype()), weights ? (twin.f() * twin.up * grad).sum(1) : Tensor()};
  }
  const Tensor out = at::empty_like(x);
  const Tensor grad_weights = weights ? at::empty_like(*weights) : Tensor();
  args.out = address(out);
  args.grad = address(grad);
  args.grad_weights = address<float>(grad_weights);
  if (out.is_cuda()) RHEA_LAUNCH(out, launch_activation, args);
  return {out, grad_weights};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<forward>(library,
                  "activate(Tensor x, int function, bool gated, Tensor? weights, Tensor? biases, Tensor? bias_rows) "
                  "-> Tensor");
  define<backward>(library,
                   "activate_backward(Tensor grad, Tensor x, int function, bool gated, Tensor? weights, "
                   "Tensor? biases, Tensor? bias_rows) -> (Tensor, Tensor)");
}

Tensor activate(const Tensor& x, const HiddenUnits& u) {
  return call<forward>("rhea::activate", x, static_cast<int64_t>(u.function), u.gated, u.weights, u.biases,
                       u.bias_rows);
}

HiddenUnitGradients activate_backward(const Tensor& grad, const Tensor& x, const HiddenUnits& u) {
  const auto [grad_x, grad_weights] = call<backward>(
      "rhea::activate_backward", grad, x, static_cast<int64_t>(u.function), u.gated, u.weights, u.biases, u.bias_rows);
  return {grad_x, grad_weights};
}

}  // namespace rhea::kernels
