#pragma once

#include <fstream>

#include "rhea/framework/base/file.h"
#include "rhea/framework/job/callback.h"

namespace rhea {

/// Writes config.yaml and metrics.jsonl.
class RunFolder final : public Callback {
 public:
  /// Keeps the metrics of the first `steps_taken` steps. The other lines and the earlier config move to previous/<n>/,
  /// and so do the event files in `events` if the run starts afresh.
  RunFolder(const fs::path& folder, const std::string& resolved_config, int64_t steps_taken, const fs::path& events);
  void on_metrics(const StepMetrics& metrics) override;

 private:
  fs::path path_;
  std::ofstream file_;
  int64_t last_step_, last_line_bytes_ = 0;
};

/// Moves a file or folder, if it exists, into `archive`.
void set_aside(const fs::path& path, const fs::path& archive);

/// The line that a run's metrics.jsonl has for a step. It is empty if there is none.
std::string logged_line(const fs::path& folder, int64_t step);

}  // namespace rhea
