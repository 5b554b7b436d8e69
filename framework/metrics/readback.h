#pragma once

#include <c10/core/Event.h>

#include <chrono>
#include <deque>
#include <functional>
#include <span>

#include "rhea/framework/metrics/step_metrics.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// Brings results to the host behind the device's work. Reading a step only after the next has been queued keeps the
/// device busy, and the time between two steps' ends is then a true step time.
class Readback {
 public:
  /// Fills in a step's metrics from the host's copy of its results.
  using Reader = std::function<void(std::span<const double> results, StepMetrics& metrics)>;

  Readback(at::Device device, Reader read) : device_(device), read_(std::move(read)) {}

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
  Reader read_;
  Mark last_;
  std::deque<Entry> queue_;
};

}  // namespace rhea
