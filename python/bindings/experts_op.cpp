// The two halves of rhea.ops.experts, on plain tensors. The formula is that of Experts (framework/nn/experts.cpp).
#include <ATen/ATen.h>

#include "bindings.h"
#include "rhea/kernels/embedding/embedding.h"
#include "rhea/kernels/gemm/experts/expert_matmul.h"
#include "rhea/kernels/routing/routing.h"

namespace rhea::python {
namespace {

/// Each choice of an expert has a row, and the rows are sorted by expert.
struct ExpertRows {
  ExpertRows(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& gate_up, Nonlinearity f)
      : order(kernels::sort_by_expert(ids, gate_up.size(0), 0, ids.numel(), kernels::expert_row_alignment(x))),
        tokens(order.choice_of_row.div(ids.size(1), "floor")),
        inputs(kernels::sorted_rows(x, tokens)),
        form{f, /*gated=*/true, kernels::embedding(weights.view({-1, 1}), order.choice_of_row, 0).squeeze(1)},
        units(kernels::expert_units(inputs, gate_up, order.ends, form)) {}

  kernels::ExpertRows order;
  Tensor tokens;
  kernels::SortedRows inputs;
  kernels::HiddenUnits form;
  kernels::GatedProduct units;
};

Tensor experts_forward(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& gate_up,
                       const Tensor& down, Nonlinearity f) {
  const ExpertRows rows(x, ids, weights, gate_up, f);
  return kernels::sum_rows(kernels::expert_matmul(rows.units.hidden, down.mT(), rows.order.ends),
                           rows.order.row_of_choice);
}

/// The gradients of x, the weights, gate_up and down. The hidden units are made again, so the op keeps only its inputs.
Tensors experts_backward(const Tensor& grad, const Tensor& x, const Tensor& ids, const Tensor& weights,
                         const Tensor& gate_up, const Tensor& down, Nonlinearity f) {
  const ExpertRows rows(x, ids, weights, gate_up, f);
  const auto& [row_of_choice, choice_of_row, ends] = rows.order;
  const kernels::SortedRows outer = kernels::sorted_rows(grad, rows.tokens);
  const kernels::HiddenUnitGradients inner =
      kernels::expert_units_backward(outer, down, rows.units.gate_up, ends, rows.form);
  const Tensor grad_gate_up = at::empty_like(gate_up);
  const Tensor grad_down = at::empty_like(down);
  kernels::expert_outer_into(grad_gate_up, {inner.x}, rows.inputs, ends, /*accumulate=*/false);
  kernels::expert_outer_into(grad_down, outer, {rows.units.hidden}, ends, /*accumulate=*/false);
  return {kernels::sum_rows(kernels::expert_matmul(inner.x, gate_up, ends), row_of_choice),
          kernels::embedding(inner.weights.unsqueeze(1), row_of_choice.flatten(), 0).view_as(ids), grad_gate_up,
          grad_down};
}

}  // namespace

void bind_experts_op(py::module_& module) {
  module.def("experts_forward", experts_forward, WithoutGil());
  module.def("experts_backward", experts_backward, WithoutGil());
}

}  // namespace rhea::python
