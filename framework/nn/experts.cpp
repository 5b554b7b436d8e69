#include "rhea/framework/nn/experts.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/matmul/lora.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/framework/runtime/conditional.h"
#include "rhea/framework/runtime/set_for_now.h"
#include "rhea/kernels/embedding/embedding.h"
#include "rhea/kernels/gemm/grouped/grouped_matmul.h"
#include "rhea/kernels/routing/routing.h"

namespace rhea {

using kernels::sum_rows;

namespace {

/// db_e = the sum of each expert's rows of dy. A product with ones takes it in one pass; 8 columns are the fewest that
/// the tensor cores' kernel takes.
void add_bias_gradient(Weight& bias, const Tensor& grad, const Tensor& ends) {
  constexpr int64_t kColumns = 8;
  const Tensor sums = grad.new_empty({ends.size(0), grad.size(1), kColumns}, at::kFloat);
  kernels::grouped_outer_into(sums, grad, grad.new_ones({grad.size(0), kColumns}), ends, /*accumulate=*/false);
  bias.add_gradient(sums.select(2, 0).contiguous());
}

/// Gives the weight an fp32 gradient that work which may or may not run can add to.
void open_gradient(Weight& weight) {
  if (const auto [buffer, accumulate] = weight.claim_gradient(); !accumulate) buffer.zero_();
  weight.claim_gradient();  // A second claim widens a 16-bit buffer.
}

}  // namespace

/// Some of the choices, one to a row and sorted by expert, with what the backward pass needs of them.
struct Experts::Rows {
  Tensor row_of_choice, token_of_row;
  Tensor ends;                  // [experts]: where each expert's rows end.
  Tensor expert_of_row;         // Only with biases.
  Tensor weights;               // [rows]: p.
  kernels::SortedRows inputs;   // [rows, dim]
  kernels::GatedProduct units;  // W1 x and W3 x side by side, and the hidden units.

  Tensors to_saved() const {
    return {row_of_choice, token_of_row, ends,          expert_of_row, weights,
            inputs.matrix, inputs.index, units.gate_up, units.hidden};
  }
  static Rows from_saved(const Tensors& t) { return {t[0], t[1], t[2], t[3], t[4], {t[5], t[6]}, {t[7], t[8]}}; }
};

Experts::Experts(const Scope& scope, const ParameterSpec& gate_up, const ParameterSpec& down, Nonlinearity activation)
    : Module(scope),
      local_count_(down.shape[0] / context().dims.ep.size()),
      activation_(activation),
      gate_up_(add_weight({gate_up})),
      down_(add_weight({down})),
      matmuls_(matmuls_of(context(), gate_up_, down_)) {
  if (down.shape[0] % context().dims.ep.size() != 0) {
    throw InputError("parallelism.expert_parallel_degree ", context().dims.ep.size(), " must divide the model's ",
                     down.shape[0], " experts");
  }
}

Experts::Experts(const Scope& scope, int64_t count, int64_t dim, int64_t hidden, Init input_init, Init output_init,
                 Nonlinearity activation, bool bias)
    : Experts(scope, {"w13", {2 * count, hidden, dim}, Role::kExpert, input_init, {}, {"w1", "w3"}},
              {"w2", {count, dim, hidden}, Role::kExpert, output_init}, activation) {
  if (!bias) return;
  gate_up_bias_ =
      &add_weight({{.name = "w13_bias", .shape = {2 * count, hidden}, .role = Role::kVector, .by_expert = true}});
  down_bias_ = &add_weight({{.name = "w2_bias", .shape = {count, dim}, .role = Role::kVector, .by_expert = true}});
}

// y[t] = sum over token t's k experts e of p[t, e] * W2_e (f(W1_e x[t]) * W3_e x[t]), for x of [T, dim].
// p is applied before the last product. There the rows are narrower, and that product's output need not be kept.
Tensor Experts::operator()(const Tensor& x, const Choices& choices, Rounds rounds,
                           std::shared_ptr<DeferredGradients> deferred) {
  for (Weight* weight : {&gate_up_, &down_}) weight->expect_gradient();
  const auto forward = [&] {
    const Tensor input = matmuls().input(x);
    Rows first = fill_rows(input, choices, 0, rounds.choices);
    const Tensor y = output_of(first);
    if (rounds.count == 1) return Forward{{y}, first.to_saved()};
    first.inputs = {};  // The later rounds need x, from which they can be gathered again.
    for_later_rounds(choices, rounds, [&](int64_t start) {
      Rows later = fill_rows(input, choices, start, rounds.choices);
      y.add_(output_of(later));
    });
    Tensors saved = first.to_saved();
    saved.insert(saved.end(), {input.detach(), choices.ids, choices.weights.detach()});
    return Forward{{y}, saved};
  };
  const auto backward = [this, rounds, deferred = std::move(deferred)](const Tensors& grads, const Tensors& saved) {
    DeferredGradients*& queue = PassState::current().deferred;
    const auto later = set_for_now(queue, queue != nullptr ? queue : deferred.get());
    const Tensor grad_y = matmuls().gradient(grads[0]);
    if (rounds.count == 1) return gradients_of(Rows::from_saved(saved), grad_y);
    const auto own = std::span(saved).last<3>();
    return gradients_in_rounds(Rows::from_saved(saved), own[0], {own[1], own[2]}, rounds, grad_y);
  };
  const Tensor y = differentiable({x, choices.weights}, forward, backward)[0];
  return down_bias_ != nullptr ? with_down_biases(y, choices) : y;
}

Experts::Rows Experts::fill_rows(const Tensor& x, const Choices& choices, int64_t first, int64_t count) const {
  const Tensor ids = choices.ids - first_expert();
  const int64_t alignment = matmuls().row_alignment(x);
  const auto [row_of_choice, choice_of_row, ends] = kernels::sort_by_expert(ids, local_count_, first, count, alignment);
  Rows rows{row_of_choice, choice_of_row.div(ids.size(1), "floor"), ends};
  // Padding rows may have any expert. With exact messages, a rank may have got no choice at all.
  if (gate_up_bias_ != nullptr)
    rows.expert_of_row =
        ids.numel() > 0 ? ids.flatten().gather(0, choice_of_row.clamp_min(0)) : at::zeros_like(choice_of_row);
  rows.inputs = matmuls().sorted(x, rows.token_of_row);
  rows.weights = kernels::embedding(choices.weights.view({-1, 1}), choice_of_row, 0).squeeze(1);
  rows.units = matmuls().units(rows.inputs, routing_of(rows));
  return rows;
}

kernels::Routing Experts::routing_of(const Rows& rows) const {
  const Tensor biases = gate_up_bias_ != nullptr ? gate_up_bias_->value().view({local_count_, -1}) : Tensor();
  return {rows.token_of_row,
          rows.ends,
          {activation_, /*gated=*/true, rows.weights, if_defined(biases), if_defined(rows.expert_of_row)}};
}

Tensor Experts::output_of(Rows& rows) const {
  return sum_rows(matmuls().output(rows.units, rows.ends), rows.row_of_choice);
}

/// Adds to the weights' gradients, and returns those of x and of p.
Tensors Experts::gradients_of(const Rows& rows, const Tensor& grad_y) {
  const auto [inputs, units] = matmuls().backward(grad_y, rows.inputs, rows.units, routing_of(rows));
  if (gate_up_bias_ != nullptr && !gate_up_bias_->is_frozen()) add_bias_gradient(*gate_up_bias_, units.x, rows.ends);
  return {sum_rows(inputs, rows.row_of_choice),
          kernels::embedding(units.weights.unsqueeze(1), rows.row_of_choice.flatten(), 0).view_as(rows.row_of_choice)};
}

Tensors Experts::gradients_in_rounds(const Rows& first, const Tensor& x, const Choices& choices, Rounds rounds,
                                     const Tensor& grad_y) {
  for (Weight* weight : weights()) {
    if (weight != down_bias_ && !weight->is_frozen()) open_gradient(*weight);
  }
  Rows rows = first;
  rows.inputs = matmuls().sorted(x, rows.token_of_row);
  Tensors grads = gradients_of(rows, grad_y);

  // A later round may keep nothing, so its weight gradients cannot be deferred.
  const auto at_once = set_for_now(PassState::current().deferred, nullptr);
  for_later_rounds(choices, rounds, [&](int64_t start) {
    const Tensors more = gradients_of(fill_rows(x, choices, start, rounds.choices), grad_y);
    for (size_t i = 0; i < grads.size(); ++i) grads[i].add_(more[i]);
  });
  return grads;
}

void Experts::for_later_rounds(const Choices& choices, Rounds rounds, const std::function<void(int64_t)>& work) const {
  const Tensor load = load_of(choices);
  const int64_t count = load.is_meta() ? 2 : rounds.count;  // They all take the same memory, so a plan runs only one.
  for (int64_t round = 1; round < count; ++round)
    run_if(load > round * rounds.choices, [&] { work(round * rounds.choices); });
}

Tensor Experts::load_of(const Choices& choices) const {
  return ((choices.ids >= first_expert()) & (choices.ids < first_expert() + local_count_)).sum();
}

// y[t] += sum over e of p[t, e] * b_e, as a small dense product in which p is zero for the experts that t did not
// choose.
Tensor Experts::with_down_biases(const Tensor& y, const Choices& choices) {
  const Tensor own = at::arange(first_expert(), first_expert() + local_count_, choices.ids.options());
  const Tensor p = ((choices.ids.unsqueeze(2) == own) * choices.weights.unsqueeze(2)).sum(1);
  return at::addmm(y, p.to(y.dtype()), down_bias_->tensor());
}

}  // namespace rhea
