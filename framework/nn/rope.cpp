#include "rhea/framework/nn/rope.h"

#include <ATen/ATen.h>

#include <numbers>

namespace rhea {

void RopeOptions::Scaling::describe(Schema& s) {
  s.field("factor", factor, "How far Llama 3 scaling stretches the longest wavelengths; 1 is off").at_least(1);
  s.field("low_freq_factor", low_freq_factor, "Channels with fewer turns in the original length are stretched fully")
      .above(0);
  s.field("high_freq_factor", high_freq_factor, "Channels with more turns in the original length are left alone")
      .above(0);
  s.require(high_freq_factor > low_freq_factor, "high_freq_factor", "must be above low_freq_factor");
  s.field("original_max_position_embeddings", original_max_position_embeddings, "The length before scaling")
      .at_least(1);
}

void RopeOptions::describe(Schema& s) {
  s.field("rope_theta", theta, "Base of the rotary frequencies").above(0);
  s.section("rope_scaling", scaling);
}

Tensor rope_table(const Context& context, int64_t head_size, const RopeOptions& options) {
  const at::TensorOptions fp32 = context.options().dtype(at::kFloat);
  if (context.device.is_meta()) return at::empty({context.max_length, head_size}, fp32);

  // In double precision, since a 16-bit or even an fp32 angle is visibly wrong at large positions.
  const RopeOptions::Scaling& scaling = options.scaling;
  Tensor frequencies = at::pow(options.theta, at::arange(0, head_size, 2, at::kDouble) / -head_size);
  const Tensor turns = frequencies * scaling.original_max_position_embeddings / (2 * std::numbers::pi);
  const Tensor kept =
      ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1);
  frequencies *= kept + (1 - kept) / scaling.factor;
  const Tensor angles = at::outer(at::arange(context.max_length, at::kDouble), frequencies);
  return at::cat({angles.cos(), angles.sin()}, 1).to(fp32);
}

}  // namespace rhea
