// The experts' products in E4M3. Tokens are quantized once, before they are sorted, so `x` and `grad_y` are codes.
#include <ATen/ATen.h>

#include "rhea/framework/nn/experts/products.h"
#include "rhea/framework/nn/float8_product.h"

namespace rhea {
namespace {

using kernels::Float8;
using kernels::Layouts;

/// [experts, outputs, inputs], or each expert's transpose. That of the whole stack has them side by side.
Float8 by_expert(const Float8Product& product, const Tensor& ends, Layouts layout) {
  const auto [values, range] = product.matrix(layout);
  const int64_t axis = layout == Layouts::kPlain ? 0 : 1;
  return {values.unflatten(axis, {ends.size(0), -1}).movedim(axis, 0), range};
}

/// dW_e = dy^T x over each expert's rows. One of dy and x is `wide`, which is sorted by expert and transposed already.
/// The other is `tokens`, with a row for each token. Its sorted copy is larger, so it is made only when the product
/// runs.
void add_float8_gradient(Weight& weight, const Float8& tokens, const Float8& wide, bool tokens_are_gradient,
                         const kernels::Routing& routing) {
  const auto product = [tokens_are_gradient, token_range = tokens.range, wide_range = wide.range](
                           const Tensors& kept, const Weight::GradientTarget& target) {
    const Tensor& ends = kept[3];
    Float8 grad = kernels::gather_sorted({kept[0], token_range}, kept[2], ends, Layouts::kTransposed).transposed;
    Float8 x{kept[1], wide_range};
    if (!tokens_are_gradient) std::swap(grad, x);
    const Tensor out = target.buffer.view({ends.size(0), -1, target.buffer.size(2)});
    kernels::float8_expert_outer_into(out, grad, x, ends, target.accumulate);
  };
  weight.defer_gradient({tokens.values, wide.values, routing.index, routing.ends}, product);
}

class Float8Products : public ExpertProducts {
 public:
  Float8Products(Float8Scales& scales, Weight& gate_up, Weight& down)
      : gate_up_(gate_up),
        down_(down),
        first_(scales, gate_up, Float8Scales::Part::kExperts),
        second_(scales, down, Float8Scales::Part::kExperts) {}

  Tensor input(const Tensor& x) const override { return first_.input(x).plain.values; }
  Tensor gradient(const Tensor& grad_y) const override {
    return second_.with_gradient_range(
        [&](const Tensor& range) { return kernels::quantize(grad_y, range, Layouts::kPlain).plain.values; });
  }

  int64_t row_alignment(const Tensor& x) const override { return kernels::float8_row_alignment(x); }
  kernels::SortedRows sorted(const Tensor& x, const Tensor& token_of_row) const override { return {x, token_of_row}; }

  kernels::GatedProduct units(const kernels::SortedRows& x, const kernels::Routing& routing) const override {
    const Float8 weight = by_expert(first_, routing.ends, Layouts::kPlain);
    const auto [gate_up, hidden] = second_.with_input_range([&](const Tensor& range) {
      return kernels::float8_units({x.matrix, first_.input_range()}, weight, range, dtype(), routing);
    });
    return {gate_up, hidden.values};
  }

  // The backward pass makes the hidden units again, since it needs them transposed.
  Tensor output(kernels::GatedProduct& units, const Tensor& ends) const override {
    return kernels::float8_expert_matmul({std::exchange(units.hidden, {}), second_.input_range()},
                                         by_expert(second_, ends, Layouts::kPlain), ends, dtype());
  }

  Gradients backward(const Tensor& grad_y, const kernels::SortedRows& x, const kernels::GatedProduct& units,
                     const kernels::Routing& routing) const override {
    const Float8 outer{grad_y, second_.gradient_range()};
    const auto [inner, wide] = first_.with_gradient_range([&](const Tensor& range) {
      const Float8 down = by_expert(second_, routing.ends, Layouts::kTransposed);
      return kernels::float8_units_backward(outer, down, units.gate_up, range, second_.input_range(), routing);
    });
    add_float8_gradient(down_, outer, inner.transposed_hidden, /*tokens_are_gradient=*/true, routing);
    add_float8_gradient(gate_up_, {x.matrix, first_.input_range()}, inner.gate_up.transposed,
                        /*tokens_are_gradient=*/false, routing);
    const Float8 weight = by_expert(first_, routing.ends, Layouts::kTransposed);
    return {kernels::float8_expert_matmul(inner.gate_up.plain, weight, routing.ends, dtype()), wide};
  }

 private:
  at::ScalarType dtype() const { return down_.memory().scalar_type(); }

  Weight &gate_up_, &down_;
  Float8Product first_, second_;
};

}  // namespace

std::unique_ptr<ExpertProducts> ExpertProducts::in_float8(Float8Scales& scales, Weight& gate_up, Weight& down) {
  return std::make_unique<Float8Products>(scales, gate_up, down);
}

}  // namespace rhea
