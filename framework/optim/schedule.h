#pragma once

#include "rhea/framework/config/schema.h"

namespace rhea {

struct ScheduleFactors {
  double lr, weight_decay;
};

/// Warm-up, a stable phase, and decay.
struct LrSchedule {
  enum class Curve : uint8_t { kConstant, kLinear, kSqrt, kCosine };

  int64_t warmup_steps = 200;
  std::optional<double> decay_ratio;
  Curve decay_type = Curve::kLinear;
  double min_lr_factor = 0;
  std::optional<int64_t> total_steps;
  Curve weight_decay_type = Curve::kConstant;

  void describe(Schema& s);

  /// The multipliers for `step`, counted from 1, in a run of `training_steps`.
  ScheduleFactors at(int64_t step, int64_t training_steps) const;
};

}  // namespace rhea
