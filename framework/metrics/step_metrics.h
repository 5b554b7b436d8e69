#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "rhea/framework/base/text.h"

namespace rhea {

/// A value that is not known is NaN.
struct StepMetrics {
  using Values = std::vector<std::pair<std::string, double>>;

  int64_t step = 0;
  double loss = NAN;       ///< The mean over the step's valid tokens, on all ranks.
  double grad_norm = NAN;  ///< Unscaled, and before clipping.
  double lr = NAN;
  double loss_scale = NAN;  ///< As used in this step.
  int64_t skipped = 0, consecutive_skips = 0;
  int64_t tokens = 0;                             ///< So far, on all ranks.
  double step_ms = NAN;                           ///< The mean since the last logged step, as are the next two.
  double tokens_per_s = NAN;                      ///< Of all ranks together.
  double mfu = NAN;                               ///< As a fraction of the GPUs' dense 16-bit peak.
  double peak_gib = NAN;                          ///< Allocated, on this rank.
  double reserved_gib = NAN;                      ///< Likewise, with what the allocator holds in reserve.
  bool stop_requested = false;                    ///< By any rank.
  std::vector<std::vector<int64_t>> expert_load;  ///< For each sparse layer, the tokens that chose each expert.
  double expert_imbalance = NAN;                  ///< The busiest expert's load over its layer's mean.
  int64_t dropped_choices = 0;                    ///< For lack of capacity, since the last logged step.
  Values extra;                                   ///< What callbacks have reported.
  Values from_model;                              ///< The model's metrics and named losses.
  int64_t samples = 0;                            ///< The number of the next one in the data.
  std::optional<int64_t> spikes;  ///< With training.spike_factor: the updates that it has skipped so far.
};

// A step's line of metrics.jsonl.

std::string json_line_of(const StepMetrics& metrics);

/// The inverse. A line does not say whose the further values were, so they all come back as `extra`.
StepMetrics metrics_in(const std::string& line);

/// The keys under which a line has StepMetrics' own fields.
const Strings& fixed_metric_names();

}  // namespace rhea
