#pragma once

#include <span>

#include "rhea/framework/metrics/step_metrics.h"
#include "rhea/framework/nn/module.h"

namespace rhea {

/// A second base class for a module that has work to do once a step, after the update, such as a router that moves its
/// bias. That work is part of the step's graph. It runs on every rank, also on those of a pipeline that do not run the
/// module.
class StepHook {
 public:
  virtual ~StepHook() = default;

  virtual void start_step() const = 0;

  /// Returns statistics_size() doubles on the device. `skip` is not zero if the update was skipped.
  virtual Tensor end_step(const Tensor& skip) const = 0;
  virtual int64_t statistics_size() const = 0;

  /// Adds those doubles to the step's metrics, once they have reached the host.
  virtual void add_to_metrics(std::span<const double> statistics, StepMetrics& metrics) const = 0;
};

/// Holds a step's totals of all the model's metrics and named losses on the device, and reduces them over the ranks.
/// Every rank builds the whole model, so all have the same table, whichever modules they run.
class MetricTable final : public StepHook {
 public:
  /// Throws InputError for a name that rhea logs itself, or that has two reductions.
  explicit MetricTable(const Module& model, const std::vector<ModelMetric*>& of_optimizer = {});

  void start_step() const override;
  Tensor end_step(const Tensor& skip) const override;
  int64_t statistics_size() const override { return slots_.numel(); }
  void add_to_metrics(std::span<const double> statistics, StepMetrics& metrics) const override;

  Strings names() const;

 private:
  const Mesh& world_;
  std::vector<const ModelMetric*> entries_;  // One for each name. Those with a maximum come first.
  int64_t maxima_ = 0;
  Tensor slots_;  // Doubles, [entries, 2].
};

}  // namespace rhea
