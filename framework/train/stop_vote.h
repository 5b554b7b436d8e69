#pragma once

#include <atomic>
#include <exception>
#include <functional>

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

/// Keeps the first error that leaves the run's state sound, such as a file that cannot be read or written. It votes
/// to stop, so that all ranks can save before the error is thrown.
class DeferredError {
 public:
  explicit DeferredError(StopVote& vote) : vote_(vote) {}

  /// Returns whether `action` has thrown.
  bool catch_from(const std::function<void()>& action) {
    try {
      action();
      return false;
    } catch (const std::exception&) {
      if (!error_) error_ = std::current_exception();
      vote_.request();
      return true;
    }
  }

  bool is_pending() const { return error_ != nullptr; }

  /// Of the pending error.
  std::string message() const {
    try {
      std::rethrow_exception(error_);
    } catch (const std::exception& error) {
      return error.what();
    }
  }

  /// The error, or null. It is then forgotten.
  std::exception_ptr take() { return std::exchange(error_, nullptr); }

 private:
  StopVote& vote_;
  std::exception_ptr error_;
};

}  // namespace rhea
