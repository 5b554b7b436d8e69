#pragma once

#include <map>

#include "rhea/framework/config/schema.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea {

struct GradScalerOptions {
  Toggle enable = Toggle::kAuto;
  float init_scale = 65536, growth_factor = 2, backoff_factor = 0.5;
  int growth_interval = 2000;
  float min_scale = 1;
  int max_consecutive_skips = 50;

  void describe(Schema& s);
};

/// Dynamic loss scaling whose whole state is one-element device tensors, so that it can be captured and never waits.
/// When disabled the scale stays 1, but non-finite steps are still flagged and counted.
class GradScaler {
 public:
  GradScaler(const GradScalerOptions& options, at::ScalarType compute_dtype, at::Device device);

  const Tensor& scale() const { return scale_; }
  Tensor inverse_scale() const;

  /// int32. Set it to skip this step.
  const Tensor& found_inf() const { return found_inf_; }

  /// Ends a step: moves the scale and the counts, and clears the flag.
  void update();

  const Tensor& skipped() const { return skipped_; }
  const Tensor& consecutive_skips() const { return consecutive_skips_; }

  /// What checkpoints keep.
  std::map<std::string, Tensor> state() const;

  bool is_enabled() const { return enabled_; }

 private:
  GradScalerOptions options_;
  bool enabled_;
  Tensor scale_, found_inf_, clean_steps_, skipped_, consecutive_skips_;
};

}  // namespace rhea
