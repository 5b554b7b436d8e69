#include "rhea/framework/nn/linear.h"

#include <ATen/ATen.h>

#include "rhea/framework/nn/autograd.h"
#include "rhea/framework/nn/last_layer.h"
#include "rhea/framework/nn/token_chunks.h"
#include "rhea/kernels/matmul/matmul.h"

namespace rhea {
namespace {

Scope parent_of(const Scope& scope) {
  const size_t dot = scope.path.rfind('.');
  return {scope.context, dot == std::string::npos ? "" : scope.path.substr(0, dot)};
}

std::string last_name(const Scope& scope) { return split(scope.path, '.').back(); }

}  // namespace

Linear::Linear(const Scope& scope, int64_t inputs, int64_t outputs, Init init, Split split, bool bias)
    : Linear(scope, inputs, {{last_name(scope), outputs, init}}, split, bias) {}

Linear::Linear(const Scope& scope, int64_t inputs, const std::vector<Projection>& projections, Split split, bool bias)
    : Module(parent_of(scope)), split_(split) {
  const std::optional<int64_t> output_axis = split == Split::kColumns ? std::optional<int64_t>(0) : std::nullopt;
  std::vector<ParameterSpec> matrices;
  std::vector<ParameterSpec> biases;
  for (const auto& [name, outputs, init] : projections) {
    matrices.push_back(
        {name + ".weight", {outputs, inputs}, Role::kMatrix, init, split == Split::kRows ? 1 : output_axis});
    biases.push_back({name + ".bias", {outputs}, Role::kVector, Init::constant(0), output_axis});
    flops_ += 6.0 * static_cast<double>(inputs * outputs);
  }
  weight_ = &add_weight(matrices);
  if (bias) bias_ = &add_weight(biases);
  // A matrix that is narrower than one FP8 tile, such as a gate's, has nothing to gain.
  const int64_t outputs = std::ranges::max(projections, {}, &Projection::outputs).outputs;
  if (context().float8 != nullptr && std::min(inputs, outputs) >= kernels::kFloat8Multiple)
    float8_.emplace(*context().float8, *weight_);
}

Tensor Linear::operator()(const Activation& x) {
  return LastLayer::run(context(), [&](bool wants_values) {
    if (split_ == Split::kNone || x.float8) return with_bias(product(x, wants_values));
    const auto [from, to] =
        split_ == Split::kRows ? std::pair(Tokens::kAll, Tokens::kShare) : std::pair(Tokens::kShare, Tokens::kAll);
    const auto multiply = [&](const Tensor& rows) { return product(rows, wants_values); };
    return with_bias(over_all_tokens(context(), x.value, from, to, multiply, wants_values));
  });
}

Tensor Linear::with_bias(const Tensor& sum) const {
  return split_ == Split::kRows && bias_ != nullptr ? sum + bias_->tensor() : sum;
}

void Linear::add_weight_gradient(const Tensor& grad, const Tensor& x) const {
  weight_->defer_gradient({grad, x}, [](const Tensors& operands, const Weight::GradientTarget& target) {
    kernels::matmul_into(target.buffer, operands[0].t(), operands[1], target.accumulate);
  });
}

// y = x W^T + b    dx = dy W    dW = dy^T x    db = the sum of dy's rows
//   x: [tokens, inputs]    W: [outputs, inputs]    y: [tokens, outputs]; under TP, this rank's part of each
Tensor Linear::product(const Activation& x, bool wants_values) {
  Weight* bias = split_ != Split::kRows ? bias_ : nullptr;
  const Float8Product* narrow = float8();
  const Float8Input input = narrow != nullptr ? narrow->input(x) : Float8Input();
  const auto forward = [&] {
    const Tensor saved = narrow != nullptr ? Tensor() : x.value;
    if (!wants_values) return Forward{{x.value.new_empty({x.value.size(0), weight_->memory().size(0)})}, {saved}};
    const OptionalTensor added = bias != nullptr ? OptionalTensor(bias->value()) : std::nullopt;
    if (narrow != nullptr) return Forward{{narrow->forward(input.plain, added)}};
    return Forward{{kernels::matmul(x.value, weight_->value().t(), added)}, {saved}};
  };
  const auto backward = [this, bias, narrow, transposed = input.transposed](const Tensors& grads,
                                                                            const Tensors& saved) {
    if (bias != nullptr) bias->add_gradient(grads[0].sum(0, /*keepdim=*/false, at::kFloat));
    if (narrow == nullptr) {
      add_weight_gradient(grads[0], saved[0]);
      return Tensors{kernels::matmul(grads[0], weight_->value())};
    }
    const kernels::Quantized grad = narrow->gradient(grads[0]);
    narrow->add_weight_gradient(grad, transposed());
    return Tensors{narrow->input_gradient(grad)};
  };
  return differentiable({x.value}, forward, backward)[0];
}

}  // namespace rhea
