#include "rhea/framework/train/stop_vote.h"

#include <ATen/ATen.h>

namespace rhea {

void StopVote::count(const StepMetrics& metrics) {
  if (metrics.stop_requested) last_step_ = std::min(last_step_, metrics.step + 1);
}

void StopVote::hold_now(const Mesh& world, at::Device device, int64_t step) {
  const Tensor votes = at::full({1}, is_requested_ ? 1 : 0, at::TensorOptions(device).dtype(at::kFloat));
  world.all_reduce(votes);
  if (votes.item<float>() > 0) last_step_ = step;
}

}  // namespace rhea
