#include "rhea/framework/optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace rhea {
namespace {

using Curve = LrSchedule::Curve;

double remaining(Curve curve, double progress) {
  const double p = std::clamp(progress, 0.0, 1.0);
  switch (curve) {
    case Curve::kLinear:
      return 1 - p;
    case Curve::kSqrt:
      return 1 - std::sqrt(p);
    case Curve::kCosine:
      return (1 + std::cos(std::numbers::pi * p)) / 2;
    case Curve::kConstant:
      break;
  }
  return 1;
}

}  // namespace

void LrSchedule::describe(Schema& s) {
  const Schema::Choices<Curve> curves{
      {"linear", Curve::kLinear}, {"sqrt", Curve::kSqrt}, {"cosine", Curve::kCosine}, {"constant", Curve::kConstant}};
  s.field("warmup_steps", warmup_steps, "Steps over which the learning rate rises to its peak").at_least(0);
  s.field("decay_ratio", decay_ratio, "Share of the steps, at the end, that decay; null means all after warm-up")
      .between(0, 1);
  s.choice("decay_type", decay_type, curves, "Shape of the decay");
  s.field("min_lr_factor", min_lr_factor, "Share of the peak at which the decay ends").in_fp32().between(0, 1);
  s.field("total_steps", total_steps, "Length of the schedule; null means training.steps").at_least(1);
  s.choice("weight_decay_type", weight_decay_type, curves,
           "Shape along which weight decay falls to zero over the whole schedule");
}

ScheduleFactors LrSchedule::at(int64_t step, int64_t training_steps) const {
  const auto n = static_cast<double>(step);
  const auto total = static_cast<double>(total_steps.value_or(training_steps));
  const double warmup = std::min(static_cast<double>(warmup_steps), total);
  const double decay = std::min(std::nearbyint(total * decay_ratio.value_or(1)), total - warmup);
  const double progress = decay > 0 ? (n - 1 - total + decay) / decay : 0;
  return {.lr = n <= warmup ? n / warmup : std::lerp(min_lr_factor, 1.0, remaining(decay_type, progress)),
          .weight_decay = remaining(weight_decay_type, (n - 1) / total)};
}

}  // namespace rhea
