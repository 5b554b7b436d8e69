#include "rhea/framework/amp/spike_guard.h"

#include <ATen/ATen.h>

namespace rhea {
namespace {

constexpr int kFewestSteps = 10;  // Before that, the level means little.

}  // namespace

void SpikeOptions::describe(Schema& s) {
  s.field("spike_factor", factor, "Skip an update whose gradient norm is this many times its recent level; null is off")
      .above(1);
  s.field("spike_window", window, "The steps over which that level is a running geometric mean")
      .between(kFewestSteps, 1 << 20);
}

SpikeGuard::SpikeGuard(const SpikeOptions& options, at::Device device)
    : options_(options), state_(at::zeros({3}, at::TensorOptions(device).dtype(at::kFloat))) {}

// level <- level + (log(norm) - level) / min(steps, window)
// A spike counts too. As a logarithm it moves the level little, and a lasting rise becomes the new level, where it
// would otherwise stop training for good.
Tensor SpikeGuard::judge(const Tensor& grad_norm, const Tensor& overflowed) const {
  const Tensors fields = state_.chunk(3);
  const Tensor& level = fields[0];
  const Tensor& steps = fields[1];
  const Tensor counts = (overflowed == 0) & (grad_norm > 0);
  const Tensor excess = at::where(counts, grad_norm.log() - level, 0);
  const Tensor is_spike = (steps >= kFewestSteps) & (excess > std::log(options_.factor.value_or(INFINITY)));
  level.add_(excess / steps.add_(counts).clamp_max_(options_.window).clamp_min(1));
  spikes().add_(is_spike);
  return is_spike;
}

}  // namespace rhea
