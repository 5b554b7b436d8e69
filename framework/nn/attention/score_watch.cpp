#include "rhea/framework/nn/attention/score_watch.h"

#include <ATen/ATen.h>

namespace rhea {

ScoreWatch::ScoreWatch(const Scope& scope, int64_t groups, std::vector<Rows> rows)
    : Module(scope),
      rows_(std::move(rows)),
      largest_(at::full({groups}, -INFINITY, context().options().dtype(at::kFloat))),
      logged_(add_metric("max_attention_score", ModelMetric::Reduction::kMax)) {}

void ScoreWatch::see(const Tensor& max_score) const {
  if (!logged_.is_wanted()) return;
  logged_.report(max_score);
  const int64_t groups = largest_.size(0) / tp().size();
  const Tensor own = largest_.narrow(0, tp().rank() * groups, groups);
  own.copy_(at::maximum(own, max_score.view({groups, -1}).amax(1)));
}

}  // namespace rhea
