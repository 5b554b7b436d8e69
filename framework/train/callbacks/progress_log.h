#pragma once

#include "rhea/framework/base/log.h"
#include "rhea/framework/data/source.h"
#include "rhea/framework/job/callback.h"

namespace rhea {

/// One line for each logged step, and one for each validation set and task.
class ProgressLog final : public Callback {
 public:
  ProgressLog(std::shared_ptr<Logger> logger, int64_t total_steps, std::shared_ptr<const DataSource> data = nullptr)
      : logger_(std::move(logger)), total_steps_(total_steps), data_(std::move(data)) {}
  void on_metrics(const StepMetrics& metrics) override;

 private:
  std::shared_ptr<Logger> logger_;
  int64_t total_steps_;
  std::shared_ptr<const DataSource> data_;
};

}  // namespace rhea
