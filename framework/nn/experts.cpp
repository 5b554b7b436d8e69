#include "rhea/framework/nn/experts.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/autograd.h"
#include "rhea/kernels/activation/activation.h"
#include "rhea/kernels/embedding/embedding.h"
#include "rhea/kernels/grouped_matmul/grouped_matmul.h"
#include "rhea/kernels/routing/routing.h"

namespace rhea {

using kernels::grouped_matmul;
using kernels::sum_rows;

namespace {

/// dW_e = dy^T x, over the rows of each expert e.
void add_weight_gradient(Weight& weight, const Tensor& grad, const Tensor& x, const Tensor& ends) {
  weight.defer_gradient({grad, x, ends}, [](const Tensors& operands, const Weight::GradientTarget& target) {
    const Tensor by_expert = target.buffer.view({operands[2].size(0), -1, target.buffer.size(2)});
    kernels::grouped_outer_into(by_expert, operands[0], operands[1], operands[2], target.accumulate);
  });
}

/// db_e = the sum of each expert's rows of dy. A product with ones takes it in one pass; 8 columns are the fewest that
/// the tensor cores' kernel takes.
void add_bias_gradient(Weight& bias, const Tensor& grad, const Tensor& ends) {
  constexpr int64_t kColumns = 8;
  const Tensor sums = grad.new_empty({ends.size(0), grad.size(1), kColumns}, at::kFloat);
  kernels::grouped_outer_into(sums, grad, grad.new_ones({grad.size(0), kColumns}), ends, /*accumulate=*/false);
  bias.add_gradient(sums.select(2, 0).contiguous());
}

}  // namespace

Experts::Experts(const Scope& scope, int64_t count, int64_t dim, int64_t hidden, Init input_init, Init output_init,
                 Nonlinearity activation, bool bias)
    : Module(scope),
      local_count_(count / context().dims.ep.size()),
      activation_(activation),
      gate_up_(add_weight({{"w13", {2 * count, hidden, dim}, Role::kExpert, input_init, {}, {"w1", "w3"}}})),
      down_(add_weight({{"w2", {count, dim, hidden}, Role::kExpert, output_init}})) {
  if (count % context().dims.ep.size() != 0) {
    throw InputError("parallelism.expert_parallel_degree ", context().dims.ep.size(), " must divide the model's ",
                     count, " experts");
  }
  if (!bias) return;
  gate_up_bias_ =
      &add_weight({{.name = "w13_bias", .shape = {2 * count, hidden}, .role = Role::kVector, .by_expert = true}});
  down_bias_ = &add_weight({{.name = "w2_bias", .shape = {count, dim}, .role = Role::kVector, .by_expert = true}});
}

// y[t] = sum over token t's k experts e of p[t, e] * W2_e (f(W1_e x[t]) * W3_e x[t])
//   x: [T, dim]    choices: [T, k]    rows: the T * k choices, sorted by expert    ends: [E], where each expert's rows
//   end
// p is applied before the last product. There the rows are narrower, and that product's output need not be kept.
Tensor Experts::operator()(const Tensor& x, const Choices& choices) {
  const auto units = [this](const Tensor& weights, const Tensor& expert_of_row) {
    const Tensor biases = gate_up_bias_ != nullptr ? gate_up_bias_->value().view({local_count_, -1}) : Tensor();
    return kernels::HiddenUnits{activation_, /*gated=*/true, weights, if_defined(biases), if_defined(expert_of_row)};
  };
  const auto forward = [&] {
    const Tensor ids = choices.ids - first_expert();
    const auto [row_of_choice, choice_of_row, ends] = kernels::sort_by_expert(ids, local_count_);
    const Tensor expert_of_row =
        gate_up_bias_ != nullptr ? ids.flatten().gather(0, choice_of_row.clamp_min(0)) : Tensor();
    const Tensor token_of_row = choice_of_row.div(choices.ids.size(1), "floor");
    const Tensor inputs = kernels::embedding(x, token_of_row, 0);  // [T * k, dim]: a lookup gathers the rows.
    const Tensor weights = kernels::embedding(choices.weights.view({-1, 1}), choice_of_row, 0).squeeze(1);
    const Tensor both = grouped_matmul(inputs, gate_up(gate_up_.value()).mT(), ends);  // [T * k, 2 * hidden]
    const Tensor hidden = kernels::activate(both, units(weights, expert_of_row));
    const Tensor out = sum_rows(grouped_matmul(hidden, down_.value().mT(), ends), row_of_choice);
    return Forward{{out}, {row_of_choice, token_of_row, ends, inputs, weights, both, hidden, expert_of_row}};
  };
  const auto backward = [this, units](const Tensors& grads, const Tensors& saved) {
    const auto [row_of_choice, token_of_row, ends, inputs, weights, both, hidden] =
        std::tie(saved[0], saved[1], saved[2], saved[3], saved[4], saved[5], saved[6]);
    Tensor grad = kernels::embedding(grads[0], token_of_row, 0);
    add_weight_gradient(down_, grad, hidden, ends);
    grad = grouped_matmul(grad, down_.value(), ends);
    const auto [grad_both, grad_weights] = kernels::activate_backward(grad, both, units(weights, saved[7]));
    if (gate_up_bias_ != nullptr) add_bias_gradient(*gate_up_bias_, grad_both, ends);
    add_weight_gradient(gate_up_, grad_both, inputs, ends);
    return Tensors{sum_rows(grouped_matmul(grad_both, gate_up(gate_up_.value()), ends), row_of_choice),
                   kernels::embedding(grad_weights.unsqueeze(1), row_of_choice.flatten(), 0).view_as(row_of_choice)};
  };
  const Tensor y = differentiable({x, choices.weights}, forward, backward)[0];
  return down_bias_ != nullptr ? with_down_biases(y, choices) : y;
}

// y[t] += sum over e of p[t, e] * b_e, as a small dense product in which p is zero for the experts that t did not
// choose.
Tensor Experts::with_down_biases(const Tensor& y, const Choices& choices) {
  const Tensor own = at::arange(first_expert(), first_expert() + local_count_, choices.ids.options());
  const Tensor p = ((choices.ids.unsqueeze(2) == own) * choices.weights.unsqueeze(2)).sum(1);
  return at::addmm(y, p.to(y.dtype()), down_bias_->tensor());
}

}  // namespace rhea
