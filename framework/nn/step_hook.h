#pragma once

#include <span>

#include "rhea/framework/metrics/step_metrics.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// A second base class for a module that has work to do once a step, after the update, such as a router that moves its
/// bias. That work is part of the step's graph. It runs on every rank, also on those of a pipeline that do not run the
/// module.
class StepHook {
 public:
  virtual ~StepHook() = default;

  virtual void start_step() const {}

  /// Returns statistics_size() doubles on the device. `skip` is not zero if the update was skipped.
  virtual Tensor end_step(const Tensor& skip) const = 0;
  virtual int64_t statistics_size() const = 0;

  /// Adds those doubles to the step's metrics, once they have reached the host.
  virtual void add_to_metrics(std::span<const double> statistics, StepMetrics& metrics) const = 0;
};

}  // namespace rhea
