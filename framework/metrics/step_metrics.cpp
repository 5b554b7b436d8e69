#include "rhea/framework/metrics/step_metrics.h"

#include "rhea/framework/base/json.h"

namespace rhea {
namespace {

using Line = nlohmann::ordered_json;

/// Calls visit(key, field, whether this step's line has it) for each field that is logged.
void for_each_field(auto& m, const auto& visit) {
  visit("step", m.step, true);
  visit("loss", m.loss, true);
  visit("grad_norm", m.grad_norm, true);
  visit("lr", m.lr, true);
  visit("loss_scale", m.loss_scale, true);
  visit("skipped", m.skipped, true);
  visit("tokens", m.tokens, true);
  visit("step_ms", m.step_ms, true);
  visit("tokens_per_s", m.tokens_per_s, true);
  visit("mfu", m.mfu, true);
  visit("peak_gib", m.peak_gib, true);
  visit("expert_imbalance", m.expert_imbalance, !m.expert_load.empty());
  visit("dropped_choices", m.dropped_choices, !m.expert_load.empty());
  visit("expert_load", m.expert_load, !m.expert_load.empty());
}

constexpr const char* kSpikes = "spikes";

}  // namespace

// The library writes a number that is not finite as null.
std::string json_line_of(const StepMetrics& metrics) {
  Line line;
  for_each_field(metrics, [&](const char* key, const auto& field, bool is_there) {
    if (is_there) line[key] = field;
  });
  if (metrics.spikes) line[kSpikes] = *metrics.spikes;
  for (const auto& [key, value] : metrics.from_model) line[key] = value;
  for (const auto& [key, value] : metrics.extra) line[key] = value;
  return line.dump(-1, ' ', false, Json::error_handler_t::replace);
}

StepMetrics metrics_in(const std::string& line) {
  StepMetrics metrics;
  Line values = Line::parse(line);
  for_each_field(metrics, [&](const char* key, auto& field, bool /*is_there*/) {
    if (!values[key].is_null()) values[key].get_to(field);
    values.erase(key);
  });
  for (const auto& [key, value] : values.items()) {
    if (key == kSpikes && value.is_number_integer()) {
      metrics.spikes = value.get<int64_t>();
    } else {
      metrics.extra.emplace_back(key, value.is_number() ? value.get<double>() : NAN);
    }
  }
  return metrics;
}

const Strings& fixed_metric_names() {
  static const Strings names = [] {
    Strings all{kSpikes};
    const StepMetrics any;
    for_each_field(any, [&](const char* key, const auto& /*field*/, bool /*is_there*/) { all.emplace_back(key); });
    return all;
  }();
  return names;
}

}  // namespace rhea
