// The experts' matmuls in E4M3. Tokens are quantized once, before they are sorted, so `x` and `grad_y` are FP8 already.
#include <ATen/ATen.h>

#include "rhea/framework/nn/matmul/float8.h"
#include "rhea/kernels/common/slow_path.h"

namespace rhea {
namespace {

using kernels::Layouts;

/// [experts, outputs, inputs], or each expert's transpose. That of the whole stack has them side by side.
Operand by_expert(const Matmul& matmul, const Tensor& ends, Layouts layout) {
  const Operand stack = matmul.weight(layout == Layouts::kTransposed);
  const int64_t axis = layout == Layouts::kPlain ? 0 : 1;
  return {stack.values.unflatten(axis, {ends.size(0), -1}).movedim(axis, 0), stack.range};
}

/// dW_e = dy^T x over each expert's rows. One of dy and x is `wide`, which is sorted by expert and transposed already.
/// The other is `tokens`, with a row for each token. Its sorted copy is larger, so it is made only when the product
/// runs.
void add_float8_gradient(Weight& weight, const Operand& tokens, const Operand& wide, bool tokens_are_gradient,
                         const kernels::Routing& routing) {
  const auto product = [tokens_are_gradient, token_range = tokens.range, wide_range = wide.range](
                           const Tensors& kept, const Weight::GradientTarget& target) {
    const Tensor& ends = kept[3];
    Operand grad = kernels::gather_sorted({kept[0], token_range}, kept[2], ends, Layouts::kTransposed).transposed;
    Operand x{kept[1], wide_range};
    if (!tokens_are_gradient) std::swap(grad, x);
    const Tensor out = target.buffer.view({ends.size(0), -1, target.buffer.size(2)});
    kernels::float8_expert_outer_into(out, grad, x, ends, target.accumulate);
  };
  weight.defer_gradient({tokens.values, wide.values, routing.index, routing.ends}, product);
}

class Float8Experts final : public ExpertMatmuls {
 public:
  Float8Experts(Float8Scales& scales, Weight& gate_up, Weight& down)
      : ExpertMatmuls(gate_up, down),
        unquantized_(gate_up, down),
        first_(scales, gate_up.parameters()[0].name, gate_up, Float8Scales::Part::kExperts),
        second_(scales, down.parameters()[0].name, down, Float8Scales::Part::kExperts) {}

  const ExpertMatmuls& for_pass() const override { return Context::is_training ? *this : unquantized_; }

  Tensor input(const Tensor& x) const override { return first_.input(x).plain.values; }
  Tensor gradient(const Tensor& grad_y) const override {
    return second_.gradient_quantizer()([&](const OptionalTensor& range) {
      return kernels::quantize(grad_y, range.value(), Layouts::kPlain).plain.values;
    });
  }

  int64_t row_alignment(const Tensor& x) const override { return kernels::float8_row_alignment(x); }
  kernels::SortedRows sorted(const Tensor& x, const Tensor& token_of_row) const override { return {x, token_of_row}; }

  kernels::GatedProduct units(const kernels::SortedRows& x, const kernels::Routing& routing) const override {
    const Operand weight = by_expert(first_, routing.ends, Layouts::kPlain);
    const auto [gate_up, hidden] = second_.input_quantizer()([&](const OptionalTensor& range) {
      return kernels::float8_units({x.matrix, first_.input_quantizer().row()}, weight, range.value(), dtype(), routing);
    });
    return {gate_up, hidden.values};
  }

  // The backward pass makes the hidden units again, since it needs them transposed.
  Tensor output(kernels::GatedProduct& units, const Tensor& ends) const override {
    return kernels::float8_expert_matmul({std::exchange(units.hidden, {}), second_.input_quantizer().row()},
                                         by_expert(second_, ends, Layouts::kPlain), ends, dtype());
  }

  Gradients backward(const Tensor& grad_y, const kernels::SortedRows& x, const kernels::GatedProduct& units,
                     const kernels::Routing& routing) const override {
    const Operand outer{grad_y, second_.gradient_quantizer().row()};
    const auto [inner, wide] = first_.gradient_quantizer()([&](const OptionalTensor& range) {
      const Operand matrices = by_expert(second_, routing.ends, Layouts::kTransposed);
      return kernels::float8_units_backward(outer, matrices, units.gate_up, range.value(),
                                            second_.input_quantizer().row(), routing);
    });
    add_float8_gradient(down(), outer, inner.transposed_hidden, /*tokens_are_gradient=*/true, routing);
    add_float8_gradient(gate_up(), {x.matrix, first_.input_quantizer().row()}, inner.gate_up.transposed,
                        /*tokens_are_gradient=*/false, routing);
    const Operand weight = by_expert(first_, routing.ends, Layouts::kTransposed);
    return {kernels::float8_expert_matmul(inner.gate_up.plain, weight, routing.ends, dtype()), wide};
  }

 private:
  at::ScalarType dtype() const { return down().memory().scalar_type(); }

  ExpertMatmuls unquantized_;
  Float8Matmul first_, second_;
};

class ExpertsWithoutFloat8 final : public ExpertMatmuls {
 public:
  using ExpertMatmuls::ExpertMatmuls;

  Tensor input(const Tensor& x) const override {
    if (Context::is_training && !x.is_meta()) {
      kernels::SlowPathLog::report(
          "the routed experts stay out of FP8, which is a slow path. It needs a Hopper GPU, and widths that are "
          "multiples of 16.");
    }
    return x;
  }
};

}  // namespace

std::unique_ptr<ExpertMatmuls> float8_experts(Float8Scales& scales, Weight& gate_up, Weight& down) {
  const Tensor& matrices = down.memory();  // [experts, dim, hidden]
  if ((matrices.size(1) | matrices.size(2)) % kernels::kFloat8Multiple != 0 || !kernels::has_float8_experts(matrices))
    return std::make_unique<ExpertsWithoutFloat8>(gate_up, down);
  return std::make_unique<Float8Experts>(scales, gate_up, down);
}

}  // namespace rhea
