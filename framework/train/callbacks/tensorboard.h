#pragma once

#include "rhea/framework/base/file.h"
#include "rhea/framework/job/callback.h"

namespace rhea {

/// Writes an event file of scalars, under torchtitan's tags.
class TensorBoardWriter final : public Callback {
 public:
  /// Readers drop what earlier launches wrote for `first_step` and later.
  TensorBoardWriter(const fs::path& folder, int64_t first_step, int ranks, double flops_per_token);
  void on_metrics(const StepMetrics& metrics) override;

 private:
  void write_event(int64_t step, const std::string& content) const;

  File file_;
  int ranks_;
  double flops_per_token_;
};

}  // namespace rhea
