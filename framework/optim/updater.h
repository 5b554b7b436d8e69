#pragma once

#include "rhea/framework/nn/parameter.h"
#include "rhea/framework/optim/options.h"

namespace rhea {

struct StateTensor {
  std::string name;  ///< "<parameter>/<state>".
  ShardedTensor value;
  std::string rule;  ///< The name of the optimizer that keeps it.
};

/// Applies one group's rule to its parameters. All state exists from construction, whether or not a parameter ever
/// gets a gradient.
class Updater {
 public:
  virtual ~Updater() = default;

  /// Leaves parameters without a gradient alone. `control` is a kernels::UpdateControl on the device.
  virtual void step(const Tensor& control) = 0;

  /// On meta tensors: takes the scratch memory, and makes the collectives, that a step would.
  virtual void rehearse() {}

  virtual std::vector<StateTensor> state() const = 0;
};

std::unique_ptr<Updater> make_elementwise_updater(Parameters parameters, const GroupOptions& group);

inline at::ScalarType state_dtype(const StepOptions& step) { return step.bf16_state ? at::kBFloat16 : at::kFloat; }

/// Where an update goes, from element `offset` of the parameter's shard on.
kernels::UpdateTarget update_target(const Parameter& parameter, int64_t offset = 0);
kernels::UpdateArgs update_args(const StepOptions& step, const Parameter& any, const Tensor& control);

}  // namespace rhea
