#include "rhea/framework/nn/float8_experts.h"

#include <ATen/ATen.h>

namespace rhea {

using kernels::Float8;
using kernels::Layouts;

namespace {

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

}  // namespace

Float8Experts::Float8Experts(Float8Scales& scales, Weight& gate_up, Weight& down)
    : gate_up_(gate_up),
      down_(down),
      first_(scales, gate_up, Float8Scales::Part::kExperts),
      second_(scales, down, Float8Scales::Part::kExperts) {}

Tensor Float8Experts::quantize_input(const Tensor& x) const { return first_.input(x).plain.values; }

Tensor Float8Experts::quantize_gradient(const Tensor& grad_y) const {
  return second_.with_gradient_range(
      [&](const Tensor& range) { return kernels::quantize(grad_y, range, Layouts::kPlain).plain.values; });
}

kernels::Float8Units Float8Experts::units(const Tensor& x, const kernels::Routing& routing) const {
  const Float8 weight = by_expert(first_, routing.ends, Layouts::kPlain);
  return second_.with_input_range([&](const Tensor& range) {
    return kernels::float8_units({x, first_.input_range()}, weight, range, gate_up_.memory().scalar_type(), routing);
  });
}

Tensor Float8Experts::output(const Tensor& hidden, const Tensor& ends) const {
  return kernels::float8_expert_matmul({hidden, second_.input_range()}, by_expert(second_, ends, Layouts::kPlain), ends,
                                       down_.memory().scalar_type());
}

ExpertGradients Float8Experts::backward(const Tensor& grad_y, const Tensor& x, const Tensor& gate_up,
                                        const kernels::Routing& routing) const {
  const Float8 outer{grad_y, second_.gradient_range()};
  const auto [inner, wide] = first_.with_gradient_range([&](const Tensor& range) {
    const Float8 down = by_expert(second_, routing.ends, Layouts::kTransposed);
    return kernels::float8_units_backward(outer, down, gate_up, range, second_.input_range(), routing);
  });
  add_float8_gradient(down_, outer, inner.transposed_hidden, /*tokens_are_gradient=*/true, routing);
  add_float8_gradient(gate_up_, {x, first_.input_range()}, inner.gate_up.transposed, /*tokens_are_gradient=*/false,
                      routing);
  const Float8 weight = by_expert(first_, routing.ends, Layouts::kTransposed);
  return {kernels::float8_expert_matmul(inner.gate_up.plain, weight, routing.ends, gate_up.scalar_type()), wide};
}

}  // namespace rhea
