#pragma once

#include <c10/core/Device.h>

#include <atomic>

#include "rhea/framework/metrics/step_metrics.h"

namespace rhea {

/// Turns the times of single steps into what a logged step shows: speed since the last logged one, and memory.
class Meter {
 public:
  /// `flops_per_token` is one rank's share.
  Meter(c10::Device device, double flops_per_token);

  /// `last` is the step before the first one, as far as it is known.
  void resume_after(StepMetrics last) { logged_ = std::move(last); }

  /// Takes every step, with its own step_ms.
  void count(const StepMetrics& metrics);

  /// Makes the step that was counted last a logged one, with `extra` added to its values. It may be logged again.
  const StepMetrics& log(const StepMetrics::Values& extra = {});

  const StepMetrics& logged() const { return logged_; }

  /// NaN before the first step. Any thread may call it.
  double slowest_step_seconds() const { return slowest_step_seconds_; }

 private:
  c10::Device device_;
  double flops_per_token_, peak_flops_;
  StepMetrics counted_, logged_;
  double unlogged_ms_ = 0;
  int64_t unlogged_drops_ = 0;
  std::atomic<double> slowest_step_seconds_ = NAN;
};

}  // namespace rhea
