#pragma once

#include "rhea/framework/config/schema.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea {

struct SpikeOptions {
  std::optional<double> factor;
  int64_t window = 50;

  void describe(Schema& s);
};

/// Finds the steps whose gradient norm is far above its recent level. Its state lies on the device, so it can be
/// captured.
class SpikeGuard {
 public:
  SpikeGuard(const SpikeOptions& options, at::Device device);

  /// Takes a step's norm, and its flag for a value that is not finite. Returns whether the step is a spike, as bool
  /// [1].
  Tensor judge(const Tensor& grad_norm, const Tensor& overflowed) const;

  Tensor spikes() const { return state_.slice(0, 2); }  ///< So far.

  /// What checkpoints keep.
  const Tensor& state() const { return state_; }

 private:
  SpikeOptions options_;
  Tensor state_;  // The logarithm of the level, the steps that it is made of, and the spikes.
};

}  // namespace rhea
