#include "rhea/framework/nn/mixture_of_experts.h"

#include <ATen/ATen.h>

#include <numeric>

namespace rhea {

void MixtureOptions::describe(Schema& s) {
  router.describe(s);
  s.field("moe_inter_dim", moe_inter_dim, "Hidden units of one expert").between(1, 1 << 20);
  s.field("num_shared_experts", num_shared_experts, "Experts that every token takes").between(0, 64);
}

MixtureOfExperts::MixtureOfExperts(const Scope& scope, int64_t dim, const MixtureOptions& options, Init input_init,
                                   Init output_init)
    : Module(scope),
      options_(options),
      router_(add<Router>("router", dim, options.router, input_init)),
      experts_(add<RoutedExperts>("experts", options.router.top_k, options.router.num_experts, dim,
                                  options.moe_inter_dim, input_init, output_init, options.activation,
                                  options.expert_biases)) {
  const bool is_gated = options.gated_shared_dim > 0;
  if (const int64_t hidden = is_gated ? options.gated_shared_dim : options.num_shared_experts * options.moe_inter_dim) {
    shared_ = &add<GatedMlp>("shared_experts", dim, GatedMlp::Form{hidden, options.expert_biases, options.activation},
                             input_init, output_init);
  }
  if (is_gated) shared_gate_ = &add<Linear>("shared_gate", dim, 1, input_init);
}

Tensor MixtureOfExperts::operator()(const Tensor& x, const Batch& batch) {
  if (shared_ == nullptr) return experts_.route(x, router_(x, batch));
  Tensor shared;
  const Tensor y = experts_.route(x, router_(x, batch), [&] { shared = (*shared_)(x); });
  return shared_gate_ != nullptr ? y.addcmul(shared, (*shared_gate_)(x).sigmoid()) : y + shared;
}

Tensor MixtureOfExperts::end_step(const Tensor& skip) const {
  const Tensor dropped = experts_.take_dropped();
  return at::cat({at::full_like(dropped, options_.router.num_experts), dropped, router_.end_step(skip)});
}

void MixtureOfExperts::add_to_metrics(std::span<const double> statistics, StepMetrics& metrics) const {
  const std::span<const double> load = statistics.subspan(2);
  const double mean = std::reduce(load.begin(), load.end()) / static_cast<double>(load.size());
  metrics.expert_imbalance = std::fmax(metrics.expert_imbalance, std::ranges::max(load) / mean);
  metrics.dropped_choices += static_cast<int64_t>(statistics[1]);
  metrics.expert_load.emplace_back(load.begin(), load.end());
}

}  // namespace rhea
