#include "rhea/framework/train/stop_vote.h"

#include <ATen/ATen.h>

namespace rhea {

void StopVote::count(const StepMetrics& metrics) {
  if (metrics.stop_requested) stop_for(metrics);
}

void StopVote::hold_now(const Mesh& world, at::Device device, int64_t step) {
  if (is_true_on_any_rank(is_requested_, world, device)) last_step_ = step;
}

bool is_true_on_any_rank(bool own, const Mesh& world, at::Device device) {
  if (world.size() == 1) return own;
  const Tensor votes = at::full({1}, own ? 1 : 0, at::TensorOptions(device).dtype(at::kFloat));
  world.all_reduce(votes);
  return votes.item<float>() > 0;
}

}  // namespace rhea
