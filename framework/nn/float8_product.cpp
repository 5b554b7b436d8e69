#include "rhea/framework/nn/float8_product.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"

namespace rhea {

using kernels::Float8;
using kernels::Layouts;
using kernels::Quantized;

Float8Product::Float8Product(Float8Scales& scales, Weight& weight, Float8Scales::Part part)
    : scales_(scales),
      weight_(weight),
      part_(part),
      input_(scales.add(part)),
      matrix_(scales.add(part, &weight)),
      gradient_(scales.add(part)) {
  for (const Parameter& parameter : weight.parameters()) {
    Shape sides = parameter.layout().global_shape();
    for (const Layout outer = parameter.layout().outer(); const Cut& cut : outer.cuts())
      sides[cut.axis] = sides[cut.axis] % cut.mesh.size() == 0 ? sides[cut.axis] / cut.mesh.size() : 1;
    if (sides.end()[-2] % kernels::kFloat8Multiple == 0 && sides.back() % kernels::kFloat8Multiple == 0) continue;
    throw InputError(part == Float8Scales::Part::kHead ? "training.float8_head" : "training.float8",
                     " needs each TP rank's part of a matrix to have sides that are multiples of ",
                     kernels::kFloat8Multiple, ", but ", parameter.name, " is ",
                     at::IntArrayRef(parameter.layout().global_shape()));
  }
}

Quantized Float8Product::quantize(const Tensor& x, Float8Scales::Slot slot, Layouts layouts) const {
  return scales_.with_range(slot, [&](const Tensor& range) { return kernels::quantize(x, range, layouts); });
}

Float8Input Float8Product::input(const Activation& x) const {
  if (x.float8) return *x.float8;
  const Tensor data = x.value.variable_data().contiguous();
  return input(data, quantize(data, input_, Layouts::kPlain).plain.values);
}

Float8Input Float8Product::input(const Tensor& x, const Tensor& codes) const {
  return {{codes, input_range()},
          [this, data = x.variable_data()] { return quantize(data, input_, Layouts::kTransposed).transposed; }};
}

Quantized Float8Product::gradient(const Tensor& grad) const { return quantize(grad, gradient_, Layouts::kBoth); }

Tensor Float8Product::multiply(const Float8& a, const Float8& b, const kernels::Float8Sum& sum) const {
  Tensor out = weight_.memory().new_empty({a.values.size(0), b.values.size(0)});
  kernels::float8_matmul_into(out, a, b, sum);
  return out;
}

Float8 Float8Product::matrix(Layouts layout) const {
  const bool counts = part_ != Float8Scales::Part::kHead;  // See Weight::gathered().
  const Float8 gathered{weight_.value_or_codes(counts).flatten(0, -2), scales_.range(matrix_)};
  if (gathered.values.scalar_type() == at::kFloat8_e4m3fn)
    return layout == Layouts::kPlain ? gathered : kernels::transposed_float8(gathered);
  const Quantized quantized = quantize(gathered.values, matrix_, layout);
  return layout == Layouts::kPlain ? quantized.plain : quantized.transposed;
}

Tensor Float8Product::forward(const Float8& x, const OptionalTensor& bias) const {
  return multiply(x, matrix(Layouts::kPlain), {.bias = bias, .fast = true});
}

Tensor Float8Product::input_gradient(const Quantized& grad) const {
  return multiply(grad.plain, matrix(Layouts::kTransposed), {});
}

void Float8Product::add_weight_gradient(const Quantized& grad, const Float8& transposed_x) const {
  const auto product = [grad_range = grad.transposed.range, x_range = transposed_x.range](
                           const Tensors& values, const Weight::GradientTarget& target) {
    kernels::float8_matmul_into(target.buffer, {values[0], grad_range}, {values[1], x_range},
                                {.accumulate = target.accumulate});
  };
  weight_.defer_gradient({grad.transposed.values, transposed_x.values}, product);
}

}  // namespace rhea
