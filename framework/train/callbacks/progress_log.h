#pragma once

#include "rhea/framework/base/log.h"
#include "rhea/framework/train/callback.h"

namespace rhea {

/// One line for each logged step.
class ProgressLog final : public Callback {
 public:
  ProgressLog(std::shared_ptr<Logger> logger, int64_t total_steps)
      : logger_(std::move(logger)), total_steps_(total_steps) {}
  void on_metrics(const StepMetrics& metrics) override;

 private:
  std::shared_ptr<Logger> logger_;
  int64_t total_steps_;
};

}  // namespace rhea
