#pragma once

#include <functional>

#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// A collective in flight. Its tensors must not be touched until wait() has been called.
class Pending {
 public:
  Pending() = default;
  explicit Pending(std::function<void()> wait) : wait_(std::move(wait)) {}

  /// On a GPU this makes the current stream wait, not the host.
  void wait() {
    if (wait_) std::exchange(wait_, nullptr)();
  }

 private:
  std::function<void()> wait_;
};

/// Carries a Mesh's collectives. Each call is one launch, whatever the number of tensors. All tensors are contiguous,
/// pieces are joined in rank order along axis 0, and reductions are sums.
class Communicator {
 public:
  virtual ~Communicator() = default;
  virtual Pending all_gather(Tensors wholes, Tensors pieces) = 0;
  virtual Pending reduce_scatter(Tensors pieces, Tensors wholes) = 0;
  virtual Pending all_reduce(Tensors tensors) = 0;
  virtual Pending all_to_all(Tensor received, Tensor sent, Shape receive_counts, Shape send_counts) = 0;

  /// To or from one member. The messages between two members arrive in the order in which they were sent. Only
  /// pipelines need these; by default they throw.
  virtual Pending send(const Tensors& tensors, int member);
  virtual Pending receive(const Tensors& tensors, int member);
};

}  // namespace rhea
