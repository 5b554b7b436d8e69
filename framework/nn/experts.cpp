#include "rhea/framework/nn/experts.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/autograd.h"
#include "rhea/kernels/embedding/embedding.h"
#include "rhea/kernels/grouped_matmul/grouped_matmul.h"
#include "rhea/kernels/routing/routing.h"
#include "rhea/kernels/swiglu/swiglu.h"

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

}  // namespace

Experts::Experts(const Scope& scope, int64_t count, int64_t dim, int64_t hidden, Init input_init, Init output_init)
    : Module(scope),
      local_count_(count / context().dims.ep.size()),
      gate_up_(add_weight({{"w13", {2 * count, hidden, dim}, Role::kExpert, input_init, {}, {"w1", "w3"}}})),
      down_(add_weight({{"w2", {count, dim, hidden}, Role::kExpert, output_init}})) {
  if (count % context().dims.ep.size() != 0) {
    throw InputError("parallelism.expert_parallel_degree ", context().dims.ep.size(), " must divide the model's ",
                     count, " experts");
  }
}

// y[t] = sum over token t's k experts e of p[t, e] * W2_e (silu(W1_e x[t]) * W3_e x[t])
//   x: [T, dim]    choices: [T, k]    rows: the T * k choices, sorted by expert    ends: [E], where each expert's rows
//   end
// p is applied before the last product. There the rows are narrower, and that product's output need not be kept.
Tensor Experts::operator()(const Tensor& x, const Choices& choices) {
  const auto forward = [&] {
    const auto [row_of_choice, choice_of_row, ends] =
        kernels::sort_by_expert(choices.ids - context().dims.ep.rank() * local_count_, local_count_);
    const Tensor token_of_row = choice_of_row.div(choices.ids.size(1), "floor");
    const Tensor inputs = kernels::embedding(x, token_of_row, 0);  // [T * k, dim]: a lookup gathers the rows.
    const Tensor weights = kernels::embedding(choices.weights.view({-1, 1}), choice_of_row, 0).squeeze(1);
    const Tensor both = grouped_matmul(inputs, gate_up(gate_up_.value()).mT(), ends);  // [T * k, 2 * hidden]
    const Tensor hidden = kernels::swiglu(both, weights);
    const Tensor out = sum_rows(grouped_matmul(hidden, down_.value().mT(), ends), row_of_choice);
    return Forward{{out}, {row_of_choice, token_of_row, ends, inputs, weights, both, hidden}};
  };
  const auto backward = [this](const Tensors& grads, const Tensors& saved) {
    const auto [row_of_choice, token_of_row, ends, inputs, weights, both, hidden] =
        std::tie(saved[0], saved[1], saved[2], saved[3], saved[4], saved[5], saved[6]);
    Tensor grad = kernels::embedding(grads[0], token_of_row, 0);
    add_weight_gradient(down_, grad, hidden, ends);
    grad = grouped_matmul(grad, down_.value(), ends);
    const auto [grad_both, grad_weights] = kernels::weighted_swiglu_backward(grad, both, weights);
    add_weight_gradient(gate_up_, grad_both, inputs, ends);
    return Tensors{sum_rows(grouped_matmul(grad_both, gate_up(gate_up_.value()), ends), row_of_choice),
                   kernels::embedding(grad_weights.unsqueeze(1), row_of_choice.flatten(), 0).view_as(row_of_choice)};
  };
  return differentiable({x, choices.weights}, forward, backward)[0];
}

}  // namespace rhea
