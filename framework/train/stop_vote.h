#pragma once

#include <atomic>

#include "rhea/framework/distributed/mesh.h"
#include "rhea/framework/metrics/step_metrics.h"

namespace rhea {

/// Makes all ranks stop after the same step when any of them is asked to. A rank's vote travels in the all-reduce that
/// each step has anyway.
class StopVote {
 public:
  /// Any thread may call these two.
  void request() { is_requested_ = true; }
  bool is_requested() const { return is_requested_; }

  /// The host reads a step's votes only after it has queued the next, so that one is the last.
  void count(const StepMetrics& metrics);

  /// The same for a reason that all ranks find in a step's metrics.
  void stop_for(const StepMetrics& metrics) { last_step_ = std::min(last_step_, metrics.step + 1); }

  /// A vote between steps, which waits for all ranks. If it is carried, `step` is the last.
  void hold_now(const Mesh& world, at::Device device, int64_t step);

  int64_t last_step() const { return last_step_; }

 private:
  std::atomic<bool> is_requested_ = false;
  int64_t last_step_ = INT64_MAX;
};

/// Waits for all ranks, and for the device.
bool is_true_on_any_rank(bool own, const Mesh& world, at::Device device);

}  // namespace rhea
