#include "rhea/framework/optim/qk_clip.h"

#include <ATen/ATen.h>

namespace rhea {

QkClip::QkClip(const Module& model, const Optimizer& optimizer, const QkClipOptions& options)
    : world_(model.context().dims.world), threshold_(options.threshold.value_or(INFINITY)) {
  const std::array<double, 4> power_of{options.query_share, 1 - options.query_share, 1, 0};  // By ScoreWatch::Makes.
  int64_t first_group = 0;
  for (const Module* module : model.modules()) {
    const auto* watch = dynamic_cast<const ScoreWatch*>(module);
    if (watch == nullptr) continue;
    const int64_t groups = largest_.emplace_back(watch->largest()).size(0);
    for (const auto& [parameter, runs] : watch->rows()) {
      if (parameter->is_frozen)
        throw InputError("optimizer.qk_clip cannot scale ", parameter->name, ", which is frozen");
      if (optimizer.has_weights_of_rule(*parameter)) {
        throw InputError("optimizer.qk_clip cannot scale ", parameter->name,
                         ", because its rule keeps other weights to ",
                         "evaluate, as schedule_free does. Give the query and key weights a group with another rule.");
      }
      std::vector<float> of_head;
      for (const auto& [length, makes] : runs)
        of_head.insert(of_head.end(), length, static_cast<float>(power_of.at(static_cast<size_t>(makes))));
      const Layout& layout = parameter->layout();
      const int64_t all_rows = layout.global_shape()[0];
      if (of_head.empty() || all_rows % (groups * std::ssize(of_head)) != 0)
        throw Error("the ", all_rows, " rows of ", parameter->name, " are not ", groups, " groups of heads of ",
                    of_head.size());
      if (layout.box().numel() == 0) continue;
      const Tensor rows = at::arange(layout.box().sizes[0], at::kLong) + layout.box().offsets[0];
      const at::Device device = model.context().device;
      scaled_.push_back({parameter, (rows.div(all_rows / groups, "floor") + first_group).to(device),
                         at::tensor(of_head).index_select(0, rows % std::ssize(of_head)).to(device)});
    }
    first_group += groups;
  }
  if (largest_.empty())
    throw InputError("optimizer.qk_clip needs attention layers that add a ScoreWatch, and this model has none");
}

void QkClip::operator()(const Tensor& skip) const {
  const Tensor scores = world_.all_gather(at::cat(largest_).unsqueeze(0)).amax(0);
  const Tensor factors = at::where((scores > threshold_) & (skip == 0), threshold_ / scores, 1);
  for (const Tensor& largest : largest_) largest.fill_(-INFINITY);
  for (const auto& [parameter, groups, powers] : scaled_) {
    const Tensor weights = parameter->master.compact().float32();
    weights.view({powers.size(0), -1}).mul_(factors.index_select(0, groups).pow(powers).unsqueeze(1));
    parameter->master.compact().store(weights);
    parameter->refresh();
  }
}

}  // namespace rhea
