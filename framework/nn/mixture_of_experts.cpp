#include "rhea/framework/nn/mixture_of_experts.h"

#include <ATen/ATen.h>

#include <numeric>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/token_exchange.h"
#include "rhea/framework/runtime/autograd.h"

namespace rhea {
namespace {

/// Every rank makes `mean_load` choices, so that is also how many a rank's experts get on average.
Experts::Rounds rounds_for(const Experts& experts, const Choices& arrived, int64_t mean_load, bool is_exact) {
  if (is_exact) return {arrived.ids.is_meta() ? mean_load : experts.load_of(arrived).item<int64_t>()};
  const int64_t most = arrived.ids.size(0) * std::min(arrived.ids.size(1), experts.local_count());
  const std::optional<double> factor = experts.context().layers.expert_kept_load;
  if (!factor || most == 0) return {most};
  const int64_t kept = std::min<int64_t>(most, std::llround(*factor * static_cast<double>(mean_load)));
  return {kept, ceil_div(most, kept)};
}

/// A part of a rank's tokens on its way to the experts and back.
struct Dispatched {
  TokenExchange exchange;
  Choices arrived;
  Experts::Rounds rounds;
  std::shared_ptr<DeferredGradients> deferred = std::make_shared<DeferredGradients>();
  TokenExchange::Arrival rows;
};

Dispatched plan_dispatch(const Experts& experts, const Choices& choices) {
  const TokenExchange exchange(experts.context(), choices.ids, experts.local_count());
  const Choices arrived = exchange.dispatch(choices);
  return {exchange, arrived, rounds_for(experts, arrived, choices.ids.numel(), exchange.is_exact())};
}

/// Each half adds to the weights' gradients, which costs more than it hides if an expert gets few rows. A capacity
/// factor is meant for all of a rank's tokens together.
bool is_worth_halving(const Experts& experts, const Choices& choices) {
  constexpr int64_t kFewestRows = 1024;
  return !(experts.context().layers.expert_dispatch.capacity_factor && Context::is_training) &&
         choices.ids.numel() >= 2 * kFewestRows * experts.local_count();
}

}  // namespace

void MixtureOptions::describe(Schema& s) {
  router.describe(s);
  s.field("moe_inter_dim", moe_inter_dim, "Hidden units of one expert").between(1, 1 << 20);
  s.field("num_shared_experts", num_shared_experts, "Experts that every token takes").between(0, 64);
}

MixtureOfExperts::MixtureOfExperts(const Scope& scope, int64_t dim, const MixtureOptions& options, Init input_init,
                                   Init output_init)
    : Module(scope),
      dim_(dim),
      options_(options),
      router_(add<Router>("router", dim, options.router, input_init)),
      experts_(add<Experts>("experts", options.router.num_experts, dim, options.moe_inter_dim, input_init, output_init,
                            options.activation, options.expert_biases)),
      dropped_(at::zeros({1}, context().options().dtype(at::kDouble))) {
  if (options.num_shared_experts > 0) {
    shared_ = &add<GatedMlp>(
        "shared_experts", dim,
        GatedMlp::Form{options.num_shared_experts * options.moe_inter_dim, options.expert_biases, options.activation},
        input_init, output_init);
  }
}

Tensor MixtureOfExperts::operator()(const Tensor& x, const Batch& batch) {
  Tensor shared;
  const Tensor y = routed(x, router_(x, batch), [&] {
    if (shared_ != nullptr) shared = (*shared_)(x);
  });
  return shared_ != nullptr ? y + shared : y;
}

// Under EP, the tokens are dispatched to the ranks that hold their experts, and the results are combined here. The
// combine and its gradient hide behind `meanwhile`, and the dispatch's gradient behind the experts' weight gradients.
// Without shared experts, a large pass goes in two halves, each of which travels while the other is computed.
Tensor MixtureOfExperts::routed(const Tensor& x, const Choices& choices, const std::function<void()>& meanwhile) {
  if (context().dims.ep.size() == 1) {
    Tensor y = experts_(x, choices);
    meanwhile();
    return y;
  }
  const Activity activity("its token exchange (see parallelism.expert_dispatch)");
  const int64_t count = shared_ == nullptr && is_worth_halving(experts_, choices) ? 2 : 1;
  const auto parts_of = [&](const Tensor& all) { return count > 1 ? all.chunk(count) : Tensors{all}; };
  const Tensors tokens = parts_of(x);
  const Tensors ids = parts_of(choices.ids);
  const Tensors weights = parts_of(choices.weights);
  std::vector<Dispatched> parts;
  parts.reserve(count);
  for (int64_t i = 0; i < count; ++i) parts.push_back(plan_dispatch(experts_, {ids[i], weights[i]}));
  for (int64_t i = 0; i < count; ++i) parts[i].rows = parts[i].exchange.start_dispatch(tokens[i], parts[i].deferred);
  for (Dispatched& part : parts)
    part.rows = part.exchange.start_combine(experts_(part.rows(), part.arrived, part.rounds, part.deferred));
  meanwhile();
  const Tensor first = parts[0].rows();
  const Tensor y = count > 1 ? at::cat({first, parts[1].rows()}) : first;
  // Counting in the backward pass counts each choice once, even if the forward pass is recomputed.
  return on_backward({y}, [this, dropped = parts[0].exchange.dropped()] { dropped_.add_(dropped); })[0];
}

bool MixtureOfExperts::has_exact_dispatch() const {
  return TokenExchange::is_exact_for(context(), options_.router.top_k, experts_.local_count());
}

Tensor MixtureOfExperts::end_step(const Tensor& skip) const {
  if (context().layers.expert_dispatch.capacity_factor) context().dims.world.all_reduce(dropped_);
  Tensor statistics = at::cat({at::full_like(dropped_, options_.router.num_experts), dropped_, router_.end_step(skip)});
  dropped_.zero_();
  return statistics;
}

void MixtureOfExperts::add_to_metrics(std::span<const double> statistics, StepMetrics& metrics) const {
  const std::span<const double> load = statistics.subspan(2);
  const double mean = std::reduce(load.begin(), load.end()) / static_cast<double>(load.size());
  metrics.expert_imbalance = std::fmax(metrics.expert_imbalance, std::ranges::max(load) / mean);
  metrics.dropped_choices += static_cast<int64_t>(statistics[1]);
  metrics.expert_load.emplace_back(load.begin(), load.end());
}

double MixtureOfExperts::flops_per_token(int64_t length) const {
  return Module::flops_per_token(length) +
         18.0 * static_cast<double>(options_.router.top_k * dim_ * options_.moe_inter_dim);
}

}  // namespace rhea
