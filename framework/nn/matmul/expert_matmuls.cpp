#include "rhea/framework/nn/matmul/expert_matmuls.h"

namespace rhea {
namespace {

using kernels::SortedRows;

/// dW_e = dy^T x, over the rows of each expert e.
void add_weight_gradient(Weight& weight, const SortedRows& grad, const SortedRows& x, const Tensor& ends) {
  const auto product = [grad_index = grad.index, x_index = x.index](const Tensors& kept,
                                                                    const Weight::GradientTarget& target) {
    const Tensor by_expert = target.buffer.view({kept[2].size(0), -1, target.buffer.size(2)});
    kernels::expert_outer_into(by_expert, {kept[0], grad_index}, {kept[1], x_index}, kept[2], target.accumulate);
  };
  weight.defer_gradient({grad.matrix, x.matrix, ends}, product);
}

}  // namespace

int64_t ExpertMatmuls::row_alignment(const Tensor& x) const { return kernels::expert_row_alignment(x); }

SortedRows ExpertMatmuls::sorted(const Tensor& x, const Tensor& token_of_row) const {
  return kernels::sorted_rows(x, token_of_row);
}

/// [experts, 2 * hidden, dim]
Tensor ExpertMatmuls::first_matrices() const {
  return gate_up_.value().view({down_.memory().size(0), -1, down_.memory().size(1)});
}

kernels::GatedProduct ExpertMatmuls::units(const SortedRows& x, const kernels::Routing& routing) const {
  return kernels::expert_units(x, first_matrices(), routing.ends, routing.units);
}

Tensor ExpertMatmuls::output(kernels::GatedProduct& units, const Tensor& ends) const {
  return kernels::expert_matmul(units.hidden, down_.value().mT(), ends);
}

ExpertMatmuls::Gradients ExpertMatmuls::backward(const Tensor& grad_y, const SortedRows& x,
                                                 const kernels::GatedProduct& units,
                                                 const kernels::Routing& routing) const {
  SortedRows outer = sorted(grad_y, routing.index);
  add_weight_gradient(down_, outer, {units.hidden}, routing.ends);
  const kernels::HiddenUnitGradients inner = kernels::expert_units_backward(std::exchange(outer, {}), down_.value(),
                                                                            units.gate_up, routing.ends, routing.units);
  add_weight_gradient(gate_up_, {inner.x}, x, routing.ends);
  return {kernels::expert_matmul(inner.x, first_matrices(), routing.ends), inner};
}

}  // namespace rhea
