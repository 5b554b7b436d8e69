#include "rhea/framework/nn/linear.h"

#include <ATen/ATen.h>

#include "rhea/framework/nn/matmul/lora.h"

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
  for (const auto& [name, outputs, init, is_precise, padded_axis] : projections) {
    matrices.push_back(
        {name + ".weight", {outputs, inputs}, Role::kMatrix, init, split == Split::kRows ? 1 : output_axis});
    matrices.back().padded_axis = padded_axis;
    biases.push_back({name + ".bias", {outputs}, Role::kVector, Init::constant(0), output_axis});
    flops_ += static_cast<double>(inputs * outputs);
  }
  weight_ = &add_weight(matrices);
  if (bias) bias_ = &add_weight(biases);
  flops_ *= weight_->flops_per_element();
  const bool is_precise = std::ranges::any_of(projections, &Projection::is_precise);
  matmul_ = matmul_of(is_precise ? *plain_recipe() : *context().recipe, *weight_);
}

Tensor Linear::operator()(const Activation& x) {
  return finish(x, split_ == Split::kRows ? Tokens::kAll : Tokens::kShare,
                [&](const Activation& rows) { return local(rows); });
}

Tensor Linear::finish(const Activation& x, Tokens has, const std::function<Tensor(const Activation&)>& layers) const {
  const Tokens gives = split_ == Split::kColumns ? Tokens::kAll : is_unread() ? Tokens::kUnreadShare : Tokens::kShare;
  Tensor y = is_shared() ? over_all_tokens(context(), x.carrier(), has, gives, layers) : layers(x);
  if (split_ == Split::kRows && bias_ != nullptr) y = y + bias_->tensor();
  if (is_last()) PassState::current().last_results.push_back(y);
  return y;
}

Tensor Linear::local(const Activation& x) {
  const auto give = [](const Tensor& y) { return Forward{{y}}; };
  const auto give_back = [](const Tensors& grads, const Tensors& /*saved*/, const Quantizer& /*q*/) {
    return grads[0];
  };
  return multiply(x, {give, give_back})[0];
}

// Where a collective or a bias lies between the matmul and the epilogue, they are two autograd functions.
Tensors Linear::operator()(const Activation& x, const Epilogue& epilogue) {
  if (!is_shared() && bias_ == nullptr) return multiply(x, epilogue);
  const Tensor y = (*this)(x);
  const auto backward = [derivative = epilogue.backward](const Tensors& grads, const Tensors& saved) {
    return Tensors{derivative(grads, saved, Quantizer::none())};
  };
  return differentiable({y}, [&] { return epilogue.forward(y.variable_data()); }, backward);
}

// TP takes the input in chunks, which it quantizes one by one.
Activation Linear::input_from(const Matmul::InputKernel& kernel) const {
  return is_shared() ? kernel(std::nullopt).first : matmul().input_from(kernel);
}

Tensor Linear::output(const Operand& x, const OptionalTensor& bias) const {
  if (!is_unread()) return matmul().forward(x, bias);
  return weight_->memory().new_full({}, NAN).expand({x.values.size(0), weight_->memory().size(0)});
}

// y = x W^T + b    dx = dy W    dW = dy^T x    db = the sum of dy's rows
//   x: [tokens, inputs]    W: [outputs, inputs]    y: [tokens, outputs]; under TP, this rank's part of each
Tensors Linear::multiply(const Activation& x, const Epilogue& epilogue) {
  Weight* bias = split_ != Split::kRows ? bias_ : nullptr;
  const Matmul& matmul = this->matmul();
  const MatmulInput input = matmul.input(x);
  weight_->expect_gradient();
  const auto forward = [&] {
    Forward result = epilogue.forward(
        output(input.plain, bias != nullptr ? OptionalTensor(weight_->padding().add(bias->value())) : std::nullopt));
    result.saved.push_back(input.saved);
    return result;
  };
  const auto backward = [this, &matmul, bias, transposed = input.transposed, derivative = epilogue.backward](
                            const Tensors& grads, const Tensors& saved) {
    const Tensor grad_y = derivative(grads, saved, matmul.gradient_quantizer());
    if (bias != nullptr && !bias->is_frozen())
      bias->add_gradient(weight_->padding().remove(grad_y.sum(0, /*keepdim=*/false, at::kFloat)));
    const Operands grad = matmul.gradient(grad_y);
    return Tensors{matmul.backward(grad, transposed(saved.back()))};
  };
  return differentiable({x.carrier()}, forward, backward);
}

}  // namespace rhea
