#pragma once

#include "rhea/framework/distributed/parallel_dims.h"
#include "rhea/framework/optim/updater.h"
#include "rhea/framework/runtime/device_struct.h"

namespace rhea {

/// For a program that steps an optimizer by itself: the fields of kernels::UpdateControl, as tensors of one element.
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
  void step(const DeviceStruct<kernels::UpdateControl>& control);
  void step(const StepControl& control);

  /// On meta tensors: takes the scratch memory, and makes the collectives, that a step would.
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
