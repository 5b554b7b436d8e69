#include "rhea/framework/amp/grad_scaler.h"

#include <ATen/ATen.h>

namespace rhea {

void GradScalerOptions::describe(Schema& s) {
  s.toggle("enable", enable, "Scale the loss; `auto` does so for float16");
  s.field("init_scale", init_scale, "The first step's scale").in_fp32().above(0);
  s.field("growth_factor", growth_factor, "Multiplies the scale after growth_interval clean steps").above(1);
  s.field("backoff_factor", backoff_factor, "Multiplies the scale after an overflow").in_fp32().above(0).below(1);
  s.field("growth_interval", growth_interval, "Clean steps in a row before the scale grows").at_least(1);
  s.field("min_scale", min_scale, "The scale never falls below this").in_fp32().above(0);
  s.require(min_scale <= init_scale, "init_scale", "must be at least min_scale, ", min_scale);
  s.field("max_consecutive_skips", max_consecutive_skips, "The run fails after this many non-finite steps in a row")
      .at_least(1);
}

GradScaler::GradScaler(const GradScalerOptions& options, at::ScalarType compute_dtype, at::Device device)
    : options_(options),
      enabled_(options.enable == Toggle::kAuto ? compute_dtype == at::kHalf : options.enable == Toggle::kOn),
      scale_(at::full({1}, enabled_ ? options.init_scale : 1.0F, at::TensorOptions(device).dtype(at::kFloat))),
      found_inf_(scale_.new_zeros({1}, at::kInt)),
      clean_steps_(scale_.new_zeros({1}, at::kInt)),
      skipped_(scale_.new_zeros({1}, at::kInt)),
      consecutive_skips_(scale_.new_zeros({1}, at::kInt)) {}

Tensor GradScaler::inverse_scale() const { return scale_.reciprocal(); }

std::map<std::string, Tensor> GradScaler::state() const {
  std::map<std::string, Tensor> all{{"skipped", skipped_}, {"consecutive_skips", consecutive_skips_}};
  if (enabled_) all.insert({{"scale", scale_}, {"clean_steps", clean_steps_}});
  return all;
}

void GradScaler::update() {
  const Tensor overflowed = found_inf_ != 0;
  skipped_ += overflowed;
  consecutive_skips_.add_(1).mul_(overflowed);
  found_inf_.zero_();
  if (!enabled_) return;

  clean_steps_.add_(1).masked_fill_(overflowed, 0);
  const Tensor due = clean_steps_ >= options_.growth_interval;
  clean_steps_.masked_fill_(due, 0);
  const Tensor grown = scale_ * options_.growth_factor;
  const Tensor shrunk = (scale_ * options_.backoff_factor).clamp_min(options_.min_scale);
  scale_.copy_(at::where(overflowed, shrunk, at::where(due & grown.isfinite(), grown, scale_)));
}

}  // namespace rhea
