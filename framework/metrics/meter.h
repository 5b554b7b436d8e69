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

  void resume_at(int64_t step, int64_t tokens) {
    logged_.step = step;
    logged_.tokens = tokens;
  }

  /// Takes every step, with its own step_ms.
  void count(const StepMetrics& metrics);

  /// Makes the step that was counted last a logged one, with `extra` added to its values. It may be logged again.
  const StepMetrics& log(const StepMetrics::Values& extra = {});

  const StepMetrics& logged() const { return logged_; }

  /// NaN before the first step. Any thread may call it.
  double step_seconds() const { return step_seconds_; }

 private:
  c10::Device device_;
  double flops_per_token_, peak_flops_;
  StepMetrics counted_, logged_;
  double unlogged_ms_ = 0;
  int64_t unlogged_drops_ = 0;
  std::atomic<double> step_seconds_ = NAN;
};

}  // namespace rhea
