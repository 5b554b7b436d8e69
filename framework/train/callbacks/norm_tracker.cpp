#include "rhea/framework/train/callbacks/norm_tracker.h"

#include <ATen/ATen.h>

#include "rhea/framework/metrics/norms.h"
#include "rhea/framework/train/trainer.h"

namespace rhea {
namespace {

std::string expert_name(const Parameter& parameter, size_t matrix) {
  const Strings& parts = parameter.interleaved;
  if (parts.empty()) return str("ep_", matrix, "/", parameter.name);
  return str("ep_", matrix / parts.size(), "/", parameter.name.substr(0, parameter.name.rfind('.') + 1),
             parts[matrix % parts.size()]);
}

void report(Trainer& trainer, std::string_view kind, const Parameter& parameter, const Tensor& whole) {
  const Strings names = whole.numel() == 1 ? Strings{"supremum"} : trainer.options().metrics.norms.norms;
  const bool has_experts = whole.dim() == 3;
  const Tensor matrix = whole.dim() > 3 ? whole.flatten(1) : whole;
  // An embedding's input is the vocabulary axis.
  const Tensors matrices =
      has_experts ? whole.unbind() : Tensors{parameter.role == Role::kEmbedding ? matrix.t() : matrix};
  for (size_t expert = 0; expert < matrices.size(); ++expert) {
    const std::vector<double> values = matrix_norms(matrices[expert], names);
    for (size_t i = 0; i < names.size(); ++i) {
      trainer.report(
          str("track_", kind, "_", names[i], "/", has_experts ? expert_name(parameter, expert) : parameter.name),
          values[i]);
    }
  }
}

Tensor whole_of(const ShardedTensor& tensor) {
  const Layout& layout = tensor.layout();
  return layout.shards() == 1 && layout.placement().is_everywhere() ? tensor.compact().decoded() : tensor.gather();
}

}  // namespace

void NormTracker::after_step(Trainer& trainer) {
  if (!trainer.options().metrics.norms.is_due(trainer.steps_taken())) return;
  const bool skipped = trainer.scaler().consecutive_skips().item<int>() > 0;
  for (const Parameter* parameter : trainer.model().parameters()) {
    if (!parameter->update) continue;
    if (skipped || !parameter->has_grad) parameter->update->local().zero_();
    report(trainer, "param", *parameter, whole_of(parameter->master));
    report(trainer, "update", *parameter, whole_of(*parameter->update));
  }
}

}  // namespace rhea
