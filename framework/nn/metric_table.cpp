#include "rhea/framework/nn/metric_table.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "rhea/framework/base/error.h"
#include "rhea/framework/metrics/step_metrics.h"

namespace rhea {

using Reduction = ModelMetric::Reduction;

MetricTable::MetricTable(const Module& model, const std::vector<ModelMetric*>& of_optimizer)
    : world_(model.context().dims.world) {
  const Strings& taken = fixed_metric_names();
  std::vector<ModelMetric*> metrics = model.metrics();
  metrics.insert(metrics.end(), of_optimizer.begin(), of_optimizer.end());
  std::ranges::stable_partition(metrics, [](const ModelMetric* m) { return m->reduction() == Reduction::kMax; });
  std::map<std::string, int64_t> rows;
  for (const ModelMetric* metric : metrics) {
    if (metric->name().empty() || std::ranges::count(taken, metric->name()) > 0)
      throw InputError("a metric or loss cannot have the name ", quote(metric->name()),
                       ". rhea logs these itself: ", join(taken));
    const auto [row, is_new] = rows.emplace(metric->name(), entries_.size());
    if (is_new) entries_.push_back(metric);
    if (is_new && metric->reduction() == Reduction::kMax) ++maxima_;
    if (entries_[row->second]->reduction() != metric->reduction())
      throw InputError("there are two metrics named ", quote(metric->name()), " with different reductions");
  }
  slots_ = at::zeros({std::ssize(entries_), 2}, model.context().options().dtype(at::kDouble));
  for (ModelMetric* metric : metrics) metric->slot_ = slots_[rows.at(metric->name())];
}

Strings MetricTable::names() const {
  Strings all;
  for (const ModelMetric* metric : entries_) all.push_back(metric->name());
  return all;
}

void MetricTable::start_step() const {
  slots_.zero_();
  slots_.narrow(0, 0, maxima_).select(1, 0).fill_(-INFINITY);
}

Tensor MetricTable::end_step(const Tensor& /*skip*/) const {
  const Tensor totals = slots_.clone();
  world_.all_reduce(totals);
  if (maxima_ > 0) {
    const auto largest = [&](const Tensor& slots) { return slots.narrow(0, 0, maxima_).select(1, 0); };
    largest(totals).copy_(world_.all_gather(largest(slots_).unsqueeze(0).contiguous()).amax(0));
  }
  return totals.flatten();
}

void MetricTable::add_to_metrics(std::span<const double> statistics, StepMetrics& metrics) const {
  for (size_t i = 0; i < entries_.size(); ++i) {
    const double total = statistics[2 * i];
    const double count = statistics[2 * i + 1];
    const Reduction reduction = entries_[i]->reduction();
    const double value = reduction == Reduction::kMean             ? total / count
                         : reduction == Reduction::kRootMeanSquare ? std::sqrt(total / count)
                                                                   : total;
    metrics.from_model.emplace_back(entries_[i]->name(), count > 0 ? value : NAN);
  }
}

}  // namespace rhea
