#pragma once

#include "rhea/framework/distributed/parallel_dims.h"
#include "rhea/framework/optim/updater.h"

namespace rhea {

/// What a step reads from the device: tensors of one element each.
struct StepControl {
  Tensor grad_factor;  ///< Unscaling and clipping together.
  Tensor skip;         ///< If not zero, no weight and no state changes.
  Tensor lr_factor, decay_factor;
  Tensor keep_updates;  ///< If not zero, each tracked parameter's `update` is written.
  Tensor step;          ///< Seeds stochastic rounding.
};

class Optimizer {
 public:
  /// Puts each parameter in exactly one group. Throws InputError if a group that the user wrote gets none.
  Optimizer(Parameters parameters, const OptimizerOptions& options, const ParallelDims& dims);

  /// Updates the parameters that have a gradient, and leaves the others alone.
  void step(const StepControl& control);
  void rehearse();

  std::vector<StateTensor> state() const;

  /// One line for each group.
  const Strings& grouping() const { return grouping_; }

 private:
  Parameters parameters_;
  std::vector<std::pair<std::string, std::unique_ptr<Updater>>> updaters_;  // With their rules' names.
  Strings grouping_;
};

}  // namespace rhea
