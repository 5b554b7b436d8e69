// Work that a step needs only now and then, when only the device knows whether it does.
#pragma once

#include <functional>
#include <memory>

#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// Runs `work` if the bool scalar `condition` is true. In a step's graph it becomes an IF node, which costs next to
/// nothing when it is false. Without a graph, the host waits for the condition. In the step before a capture it always
/// runs, so it has to be harmless when the condition is false.
///
/// It may write only to tensors that exist already, must keep none that it makes, and must start no collective.
void run_if(const Tensor& condition, const std::function<void()>& work);

/// What the IF nodes of one CUDA graph need: a stream on which they are captured, and the scratch memory that they
/// share. It must outlive the graph.
class ConditionalNodes {
 public:
  /// Runs `step` while the graph is being captured on this thread, so that run_if() adds nodes to it.
  void capture(const std::function<void()>& step);

 private:
  friend void run_if(const Tensor& condition, const std::function<void()>& work);

  void add(const Tensor& condition, const std::function<void()>& work);

  struct Resources;

  std::shared_ptr<Resources> resources_;  // Made for the first node.
};

}  // namespace rhea
