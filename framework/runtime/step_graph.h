#pragma once

#include <c10/core/Device.h>

#include "rhea/framework/base/log.h"
#include "rhea/framework/config/schema.h"

namespace rhea {

/// Runs a step function again and again, as one CUDA graph where it can.
///
/// The first call is an ordinary step that doubles as the warm-up. The second captures, which executes nothing, and
/// then replays. So neither costs a batch or an update. Whatever varies between steps must live in device tensors.
///
/// A step that makes the host wait for the device cannot be captured. The first call finds that out and names the
/// cause: as an error if the graph was demanded, and under `auto` as a warning, after which steps run uncaptured.
class StepGraph {
 public:
  StepGraph(std::function<void()> step, Toggle mode, c10::Device device, Logger& logger);
  ~StepGraph();
  StepGraph(const StepGraph&) = delete;
  StepGraph& operator=(const StepGraph&) = delete;

  void run();
  bool is_captured() const;

 private:
  class Capture;

  std::function<void()> step_;
  std::unique_ptr<Capture> capture_;
};

}  // namespace rhea
