#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// Lets any host thread see that the device is getting on with its queued work, also inside a replayed graph.
class Heartbeat {
 public:
  explicit Heartbeat(at::Device device);

  /// Queues a beat, which is a copy of one number to pinned host memory. It can be captured.
  void queue() const;

  /// Whether a beat has come since the last call.
  bool take() const;

 private:
  Tensor one_, seen_;
};

}  // namespace rhea
