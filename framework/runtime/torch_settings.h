// The two things that a step changes in LibTorch's global state, each only for as long as it must.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

namespace rhea {

/// LibTorch's setting is global, so a trainer holds it only while it queues a step.
class DeterministicAlgorithms {
 public:
  explicit DeterministicAlgorithms(bool wanted) : changed_(wanted && !at::globalContext().deterministicAlgorithms()) {
    if (changed_) set(true, false);
  }
  ~DeterministicAlgorithms() {
    if (changed_) set(false, filled_);
  }
  DeterministicAlgorithms(const DeterministicAlgorithms&) = delete;
  DeterministicAlgorithms& operator=(const DeterministicAlgorithms&) = delete;

 private:
  static void set(bool deterministic, bool fill_new_memory) {
    at::globalContext().setDeterministicAlgorithms(deterministic, /*warn_only=*/false);
    at::globalContext().setDeterministicFillUninitializedMemory(fill_new_memory);
  }

  bool changed_;
  bool filled_ = at::globalContext().deterministicFillUninitializedMemory();
};

/// With a seed for each step, what plugins draw from LibTorch needs no state to resume. The generator is the host
/// program's too, which gets its own state back.
class SeededGenerator {
 public:
  SeededGenerator(at::Device device, uint64_t key) : generator_(at::globalContext().defaultGenerator(device)) {
    const std::scoped_lock lock(generator_.mutex());
    hosts_state_ = generator_.get_state();
    generator_.set_current_seed(key);
  }
  ~SeededGenerator() {
    const std::scoped_lock lock(generator_.mutex());
    try {
      generator_.set_state(hosts_state_);
    } catch (const c10::Error&) {
      return;  // A capture has failed, and that is the error to report.
    }
  }
  SeededGenerator(const SeededGenerator&) = delete;
  SeededGenerator& operator=(const SeededGenerator&) = delete;

 private:
  at::Generator generator_;
  at::Tensor hosts_state_;
};

}  // namespace rhea
