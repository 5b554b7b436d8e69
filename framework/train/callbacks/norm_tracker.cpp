#include "rhea/framework/train/callbacks/norm_tracker.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/name_pattern.h"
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
  return layout.shards() == 1 && layout.placement().is_everywhere() ? tensor.local() : tensor.gather();
}

}  // namespace

void NormOptions::describe(Schema& s) {
  s.field("log_norm_freq", log_norm_freq, "Log norms of weights and updates every this many steps; 0 is off")
      .at_least(0);
  Strings accepted{"default", "all", "rms_to_l1"};
  accepted.insert(accepted.begin() + 2, norm_names().begin(), norm_names().end());
  s.choices("norms_to_log", norms, accepted, "`default` is the first five; `rms_to_l1` is an old name of `rms_to_inf`");
  s.require(!norms.empty() || log_norm_freq == 0, "norms_to_log",
            "is empty. Name some norms, or set log_norm_freq to 0.");
  s.field("norm_parameters", patterns,
          "Regular expressions for the parameters to track; none means the embedding and the head");

  const Strings asked = std::exchange(norms, {});
  const auto has = [&](const std::string& word) { return std::ranges::count(asked, word) > 0; };
  for (int i = 0; i < std::ssize(norm_names()); ++i) {
    const std::string& name = norm_names()[i];
    if (has(name) || has("all") || (has("default") && i < kDefaultNorms) || (name == "rms_to_inf" && has("rms_to_l1")))
      norms.push_back(name);
  }
}

void NormOptions::mark_tracked(const Parameters& parameters) const {
  if (log_norm_freq == 0) return;
  const auto track = [&](const std::function<bool(const Parameter&)>& is_wanted) {
    for (Parameter* p : parameters) {
      if (is_wanted(*p)) p->update.emplace(at::zeros_like(p->master.padded()), p->layout());
    }
  };
  if (patterns.empty()) track([](const Parameter& p) { return p.role == Role::kEmbedding || p.role == Role::kHead; });
  for (const std::string& text : patterns) {
    const NamePattern pattern(text, "metrics.norm_parameters");
    pattern.require_a_match(names_of(parameters));
    track([&](const Parameter& p) { return pattern.matches(p.name); });
  }
}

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
