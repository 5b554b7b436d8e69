#pragma once

#include <deque>

#include "rhea/framework/nn/parameter.h"
#include "rhea/framework/optim/options.h"

namespace rhea {

/// The parameters of a group that get the same numbers. A group has several cohorts only under muP or Hyperball.
struct Cohort {
  Parameters parameters;
  StepOptions step;
  double eps_factor = 1;
  std::shared_ptr<Rule> rule;

  /// If the group has ramps, what this step reads from the device: a float for each, or an elementwise rule's struct.
  Tensor ramped;

  /// Under Hyperball the rule moves no weight. It leaves -lr * U in these, which exist only during the step.
  bool is_on_ball = false;
  std::map<const Parameter*, Tensor> updates;

  /// Where an update goes, from element `offset` of the parameter's shard on.
  kernels::UpdateTarget target(const Parameter& parameter, int64_t offset = 0) const;
  kernels::UpdateArgs args(const Tensor& control) const;

  at::ScalarType state_dtype() const { return step.bf16_state ? at::kBFloat16 : at::kFloat; }
};

using Cohorts = std::deque<Cohort>;

}  // namespace rhea
