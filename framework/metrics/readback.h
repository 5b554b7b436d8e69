#pragma once

#include <c10/core/Event.h>

#include <chrono>
#include <deque>

#include "rhea/framework/metrics/step_metrics.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// What a step leaves on the device, in this order, as one tensor of doubles. Each sparse layer's statistics follow.
enum StepResult : uint8_t { kLoss, kGradNorm, kLossScale, kStopVotes, kSkipped, kConsecutiveSkips, kStepResults };

/// Brings results to the host behind the device's work. Reading a step only after the next has been queued keeps the
/// device busy, and the time between two steps' ends is then a true step time.
class Readback {
 public:
  explicit Readback(at::Device device) : device_(device) {}

  /// Call before queueing a step.
  void start_clock();

  /// Call after queueing a step, with what the host knows of it.
  void push(StepMetrics metrics, const Tensor& results);

  size_t size() const { return queue_.size(); }
  StepMetrics& newest();

  /// Waits for the oldest step and completes its metrics; step_ms is that step's alone.
  StepMetrics pop();

 private:
  struct Mark {
    std::shared_ptr<c10::Event> event;  // On a GPU.
    std::chrono::steady_clock::time_point time;
  };
  struct Entry {
    StepMetrics metrics;
    Tensor results;
    Mark begin, end;
  };

  Mark mark() const;

  at::Device device_;
  Mark last_;
  std::deque<Entry> queue_;
};

}  // namespace rhea
