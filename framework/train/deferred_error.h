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
