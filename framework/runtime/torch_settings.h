// The two things that a step changes in LibTorch's global state.
#pragma once

#include <ATen/Context.h>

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

/// With a seed for each step, what plugins draw from LibTorch needs no state to resume.
inline void seed_generator(at::Device device, uint64_t key) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(key);
}

}  // namespace rhea
