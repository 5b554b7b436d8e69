#include "rhea/framework/nn/linear.h"

#include <ATen/ATen.h>

#include "rhea/framework/nn/autograd.h"
#include "rhea/framework/nn/sequence_parallel.h"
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
}

Tensor Linear::operator()(const Tensor& x) {
  if (split_ != Split::kRows) return product(split_ == Split::kColumns ? gather_tokens(x, tp()) : x, bias_);
  const Tensor sum = scatter_tokens(product(x, nullptr), tp());
  return bias_ != nullptr ? sum + bias_->tensor() : sum;  // After the sum over ranks, so that it counts once.
}

Tensor Linear::product(const Tensor& x, Weight* bias) {
  const auto forward = [&] {
    const Tensor matrix = weight_->value().t();
    return Forward{{bias != nullptr ? at::addmm(bias->value(), x, matrix) : x.mm(matrix)}, {x}};
  };
  const auto backward = [this, bias](const Tensors& grads, const Tensors& saved) {
    const Tensor& grad = grads[0];
    const auto [buffer, accumulate] = weight_->claim_gradient();
    kernels::matmul_into(buffer, grad.t(), saved[0], accumulate);
    if (bias != nullptr) bias->add_gradient(grad.sum(0, /*keepdim=*/false, at::kFloat));
    return Tensors{grad.mm(weight_->value())};
  };
  return differentiable({x}, forward, backward)[0];
}

}  // namespace rhea
