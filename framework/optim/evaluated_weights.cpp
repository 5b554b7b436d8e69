#include "rhea/framework/optim/evaluated_weights.h"

namespace rhea {

EvaluatedWeights::EvaluatedWeights(const Optimizer& optimizer) {
  try {
    for (const Parameter* parameter : optimizer.evaluated_parameters()) {
      const Tensor& master = parameter->master.local();
      const Tensor evaluated = optimizer.evaluated(*parameter).local();
      originals_.emplace_back(parameter->compute.local(), parameter->has_compute_copy() ? master : master.clone());
      parameter->compute.local().copy_(evaluated);
    }
  } catch (...) {
    restore();  // The run will be saved.
    throw;
  }
}

void EvaluatedWeights::restore() const {
  for (const auto& [memory, original] : originals_) memory.copy_(original);
}

}  // namespace rhea
