#include "rhea/framework/nn/matmul/matmul.h"

#include <ATen/ATen.h>

#include "rhea/framework/nn/matmul/expert_matmuls.h"
#include "rhea/kernels/common/types.h"
#include "rhea/kernels/gemm/dense/matmul.h"
#include "rhea/kernels/gemm/gated/gated_matmul.h"

namespace rhea {

std::shared_ptr<Recipe> plain_recipe() { return std::make_shared<Recipe>(); }

std::unique_ptr<ExpertMatmuls> Recipe::experts(Weight& gate_up, Weight& down) {
  return std::make_unique<ExpertMatmuls>(gate_up, down);
}

const Quantizer& Quantizer::none() {
  static const Quantizer plain;
  return plain;
}

Tensor Matmul::multiply(const Operand& a, const Operand& b, const Sum& sum) const {
  Tensor out = weight_.memory().new_empty({a.values.size(0), b.values.size(0)});
  multiply_into(out, a, b, sum);
  return out;
}

Tensor Matmul::forward(const Operand& x, const OptionalTensor& bias) const {
  return multiply(x, weight(/*transposed=*/false), {.bias = bias, .is_forward = true});
}

Tensor Matmul::backward(const Operands& grad, Operand transposed_x) const {
  add_weight_gradient(grad, std::exchange(transposed_x, {}));  // A quantized copy is freed before dx takes memory.
  return multiply(grad.plain, weight(/*transposed=*/true), {});
}

void Matmul::add_weight_gradient(const Operands& grad, const Operand& transposed_x) const {
  if (weight_.is_frozen()) return;
  const Tensor grad_range = grad.transposed.range, x_range = transposed_x.range;
  const auto write = [=, this](const Tensors& values, const Weight::GradientTarget& target) {
    const Operand a{values[0], grad_range}, b{values[1], x_range};
    const Padding& padding = weight_.padding();
    if (!padding.is_on()) return multiply_into(target.buffer, a, b, {.accumulate = target.accumulate});
    const Tensor padded = target.buffer.new_empty(padding.padded(target.buffer.sizes()));
    multiply_into(padded, a, b, {});
    target.accumulate ? target.buffer.add_(padding.remove(padded)) : target.buffer.copy_(padding.remove(padded));
  };
  const auto add = [=, this](const Tensors& values, const Tensor& sum, int64_t seed) {
    return !weight_.padding().is_on() && add_stochastically(sum, {values[0], grad_range}, {values[1], x_range}, seed);
  };
  weight_.defer_gradient({grad.transposed.values, transposed_x.values}, write, add);
}

MatmulInput Matmul::input(const Activation& x) const {
  MatmulInput prepared = prepare(x);
  if (needs_input()) return prepared;
  return {prepared.plain, Tensor(), [](const Tensor& /*saved*/) { return Operand(); }};
}

// In the compute dtype, an operand is the tensor itself, and its transpose is a view.

MatmulInput Matmul::prepare(const Activation& x) const {
  const Tensor values = x.values();
  return {{values}, values, [](const Tensor& saved) { return Operand{saved.t()}; }};
}

Operands Matmul::gradient(const Tensor& grad) const { return {{grad}, {grad.t()}}; }
Operand Matmul::weight(bool transposed) const {
  const Tensor matrix = weight_.padding().add(weight_.value());
  return {transposed ? matrix.t() : matrix};
}

Operand Matmul::transpose(const Operand& x) const { return {x.values.t()}; }

void Matmul::multiply_into(const Tensor& out, const Operand& a, const Operand& b, const Sum& sum) const {
  kernels::matmul_into(out, a.values, b.values.t(), sum.accumulate, sum.bias);
}

bool Matmul::add_stochastically(const Tensor& sum, const Operand& a, const Operand& b, int64_t seed) const {
  return kernels::add_matmul_stochastically(sum, a.values, b.values.t(), seed);
}

Tensor Matmul::aligned_output(int64_t tokens) const {
  constexpr int64_t kRowAlignment = 64;
  const int64_t outputs = weight_.memory().size(0);
  return weight_.memory().new_empty({tokens, round_up(outputs, kRowAlignment)}).narrow(1, 0, outputs);
}

Matmul::Units Matmul::gated(const Operand& x, Nonlinearity f, const Matmul& next) const {
  const auto [gate_up, hidden] = kernels::gated_matmul(x.values.contiguous(), weight(/*transposed=*/false).values, f);
  return {gate_up, next.input(hidden).plain, hidden};
}

Operands Matmul::gated_backward(const Operands& grad, Nonlinearity f, const Matmul& first, const Tensor& gate_up,
                                const Operand& kept) const {
  const Tensor hidden = kept.values.defined() ? kept.values : gate_up.new_empty({gate_up.size(0), gate_up.size(1) / 2});
  const OptionalTensor to_fill = kept.values.defined() ? OptionalTensor() : hidden;
  const Tensor grad_gate_up =
      kernels::gated_matmul_backward(grad.plain.values, weight(/*transposed=*/false).values, gate_up, f, to_fill);
  add_weight_gradient(grad, {hidden.t()});
  return first.gradient(grad_gate_up);
}

}  // namespace rhea
