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

// The weights are applied before the last product. There the rows are narrower, and its output need not be kept.
Tensor Experts::operator()(const Tensor& x, const Choices& choices) {
  const auto forward = [&] {
    const auto [row_of_choice, choice_of_row, ends] =
        kernels::sort_by_expert(choices.ids - context().dims.ep.rank() * local_count_, local_count_);
    const Tensor token_of_row = choice_of_row.div(choices.ids.size(1), "floor");
    const Tensor inputs = kernels::embedding(x, token_of_row, 0);
    const Tensor weights = kernels::embedding(choices.weights.view({-1, 1}), choice_of_row, 0).squeeze(1);
    const Tensor both = grouped_matmul(inputs, gate_up(gate_up_.value()).mT(), ends);
    const Tensor hidden = kernels::swiglu(both, weights);
    const Tensor out = sum_rows(grouped_matmul(hidden, down_.value().mT(), ends), row_of_choice);
    return Forward{{out}, {row_of_choice, token_of_row, ends, inputs, weights, both, hidden}};
  };
  const auto backward = [this](const Tensors& grads, const Tensors& saved) {
    const auto [row_of_choice, token_of_row, ends, inputs, weights, both, hidden] =
        std::tie(saved[0], saved[1], saved[2], saved[3], saved[4], saved[5], saved[6]);
    Tensor grad = kernels::embedding(grads[0], token_of_row, 0);
    const Weight::GradientTarget second = down_.claim_gradient();
    kernels::grouped_outer_into(second.buffer, grad, hidden, ends, second.accumulate);
    grad = grouped_matmul(grad, down_.value(), ends);
    const auto [grad_both, grad_weights] = kernels::weighted_swiglu_backward(grad, both, weights);
    const Weight::GradientTarget first = gate_up_.claim_gradient();
    kernels::grouped_outer_into(gate_up(first.buffer), grad_both, inputs, ends, first.accumulate);
    return Tensors{sum_rows(grouped_matmul(grad_both, gate_up(gate_up_.value()), ends), row_of_choice),
                   kernels::embedding(grad_weights.unsqueeze(1), row_of_choice.flatten(), 0).view_as(row_of_choice)};
  };
  return differentiable({x, choices.weights}, forward, backward)[0];
}

}  // namespace rhea
