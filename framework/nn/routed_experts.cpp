#include "rhea/framework/nn/routed_experts.h"

#include <ATen/ATen.h>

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

// Under EP, the tokens are dispatched to the ranks that hold their experts, and the results are combined here. The
// combine and its gradient hide behind `meanwhile`, and the dispatch's gradient behind the experts' weight gradients.
// Without such work, a large pass goes in two halves, each of which travels while the other is computed.
Tensor RoutedExperts::route(const Tensor& x, const Choices& choices, const std::function<void()>& meanwhile) {
  if (context().dims.ep.size() == 1) {
    Tensor y = (*this)(x, choices);
    if (meanwhile) meanwhile();
    return y;
  }
  const Activity activity("its token exchange (see parallelism.expert_dispatch)");
  const int64_t count = !meanwhile && is_worth_halving(*this, choices) ? 2 : 1;
  const auto parts_of = [&](const Tensor& all) { return count > 1 ? all.chunk(count) : Tensors{all}; };
  const Tensors tokens = parts_of(x);
  const Tensors ids = parts_of(choices.ids);
  const Tensors weights = parts_of(choices.weights);
  std::vector<Dispatched> parts;
  parts.reserve(count);
  for (int64_t i = 0; i < count; ++i) parts.push_back(plan_dispatch(*this, {ids[i], weights[i]}));
  for (int64_t i = 0; i < count; ++i) parts[i].rows = parts[i].exchange.start_dispatch(tokens[i], parts[i].deferred);
  for (Dispatched& part : parts)
    part.rows = part.exchange.start_combine((*this)(part.rows(), part.arrived, part.rounds, part.deferred));
  if (meanwhile) meanwhile();
  const Tensor first = parts[0].rows();
  const Tensor y = count > 1 ? at::cat({first, parts[1].rows()}) : first;
  // Counting in the backward pass counts each choice once, even if the forward pass is recomputed.
  return on_backward({y}, [this, dropped = parts[0].exchange.dropped()] { dropped_.add_(dropped); })[0];
}

bool RoutedExperts::has_exact_dispatch() const { return TokenExchange::is_exact_for(context(), top_k_, local_count()); }

Tensor RoutedExperts::take_dropped() const {
  if (context().layers.expert_dispatch.capacity_factor) context().dims.world.all_reduce(dropped_);
  Tensor dropped = dropped_.clone();
  dropped_.zero_();
  return dropped;
}

Tensor RoutedExperts::new_count() const { return at::zeros({1}, context().options().dtype(at::kDouble)); }

double RoutedExperts::flops_per_token(int64_t /*length*/) const {
  const Shape& shape = down().parameters()[0].master.global_shape();
  return (2 * gate_up().flops_per_element() + down().flops_per_element()) *
         static_cast<double>(top_k_ * shape[1] * shape[2]);
}

}  // namespace rhea
