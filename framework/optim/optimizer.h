#pragma once

#include "rhea/framework/nn/parameter.h"
#include "rhea/framework/optim/options.h"

namespace rhea {

/// What a step reads from the device: one-element fp32 tensors, apart from the int32 flag.
struct StepControl {
  Tensor grad_factor;  ///< Unscaling and clipping together.
  Tensor skip;         ///< If not zero, no weight and no state changes.
  Tensor lr_factor, decay_factor;
};

struct StateTensor {
  std::string name;  ///< "<parameter>/<state>".
  ShardedTensor value;
};

class Optimizer {
 public:
  /// All state exists from here on, whether or not a parameter ever gets a gradient.
  Optimizer(Parameters parameters, OptimizerOptions options);

  /// Updates the parameters that have a gradient, and leaves the others alone. Never waits for the device.
  void step(const StepControl& control);

  std::vector<StateTensor> state() const;

 private:
  Parameters parameters_;
  OptimizerOptions options_;
  const ElementwiseRule& rule_;
  std::vector<std::vector<ShardedTensor>> states_;
  Tensor steps_;  // int32, one for each parameter.
};

}  // namespace rhea
