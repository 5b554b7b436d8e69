#pragma once

#include <exception>
#include <functional>

#include "rhea/framework/train/stop_vote.h"

namespace rhea {

/// Keeps the first error that leaves the run's state sound, such as a file that cannot be read or written. It votes
/// to stop, so that all ranks can save before the error is thrown.
class DeferredError {
 public:
  explicit DeferredError(StopVote& vote) : vote_(vote) {}

  void catch_from(const std::function<void()>& action) {
    try {
      action();
    } catch (const std::exception&) {
      if (!error_) error_ = std::current_exception();
      vote_.request();
    }
  }

  /// The error, or null. It is then forgotten.
  std::exception_ptr take() { return std::exchange(error_, nullptr); }

 private:
  StopVote& vote_;
  std::exception_ptr error_;
};

}  // namespace rhea
