#include "rhea/framework/nn/token_exchange.h"

#include <ATen/ATen.h>

#include "rhea/framework/runtime/autograd.h"
#include "rhea/kernels/embedding/embedding.h"

namespace rhea {
namespace {

using Dispatch = ExpertDispatchOptions::Mode;

/// The share of the tokens that a rank receives when the experts are chosen at random.
double expected_share(int64_t top_k, int64_t experts_per_rank, int ranks) {
  double missed = 1;
  for (int64_t k = 0; k < top_k; ++k)
    missed *=
        1 - std::min(1.0, static_cast<double>(experts_per_rank) / static_cast<double>(experts_per_rank * ranks - k));
  return 1 - missed;
}

/// Validation drops no token for lack of an expert's capacity.
ExpertDispatchOptions dispatch_of(const Context& context) {
  ExpertDispatchOptions options = context.layers.expert_dispatch;
  if (!Context::is_training) options.capacity_factor.reset();
  return options;
}

Shape on_host(const Tensor& counts) {
  const Tensor host = counts.cpu();
  return {host.const_data_ptr<int64_t>(), host.const_data_ptr<int64_t>() + host.numel()};
}

}  // namespace

bool TokenExchange::is_exact_for(const Context& context, int64_t top_k, int64_t experts_per_rank) {
  const auto [mode, capacity_factor] = dispatch_of(context);
  const bool is_mostly_padding = expected_share(top_k, experts_per_rank, context.dims.ep.size()) < 0.5;
  return mode == Dispatch::kExact || (mode == Dispatch::kAuto && !capacity_factor && is_mostly_padding);
}

TokenExchange::TokenExchange(const Context& context, const Tensor& ids, int64_t experts_per_rank)
    : ep_(context.dims.ep) {
  const std::optional<double> capacity_factor = dispatch_of(context).capacity_factor;
  const double share = expected_share(ids.size(1), experts_per_rank, ep_.size());
  const auto tokens_for = [&](double fraction) {
    return std::llround(std::ceil(std::min(fraction, 1.0) * static_cast<double>(ids.size(0))));
  };
  is_exact_ = is_exact_for(context, ids.size(1), experts_per_rank);
  const int64_t capacity = tokens_for(capacity_factor ? *capacity_factor * share : 1);
  slots_ = kernels::assign_slots(ids, experts_per_rank, ep_.size(), capacity, is_exact_);
  sent_ = received_ = Shape(ep_.size(), is_exact_ ? tokens_for(share) : capacity);
  if (is_exact_ && !ids.is_meta()) {  // A plan has no counts to read, and keeps the expected ones.
    const Shape one_each(ep_.size(), 1);
    sent_ = on_host(slots_.counts);
    received_ = on_host(ep_.all_to_all(slots_.counts, one_each, one_each));
  }
  slots_.token_of_slot = slots_.token_of_slot.slice(0, 0, c10::sum_integers(sent_));
}

/// An all-to-all that has started.
class TokenExchange::Flight {
 public:
  Flight() = default;
  Flight(const Mesh& mesh, Tensor sent, const Shape& receive_counts, const Shape& send_counts)
      : sent_(std::move(sent)), pending_(mesh.start_all_to_all(received_, sent_, receive_counts, send_counts)) {}

  Tensor wait() {
    pending_.wait();
    sent_.reset();
    return std::exchange(received_, {});
  }

 private:
  Tensor sent_, received_;
  Pending pending_;
};

TokenExchange::Flight TokenExchange::send(const Tensor& rows, bool outward) const {
  if (outward) return {ep_, kernels::embedding(rows.contiguous(), slots_.token_of_slot, 0), received_, sent_};
  return {ep_, rows, sent_, received_};
}

Tensor TokenExchange::land(Flight& flight, bool outward) const {
  return outward ? flight.wait() : kernels::sum_rows(flight.wait(), slots_.slot_of_token);
}

// Starting and waiting are two functions to autograd, joined by an empty tensor, and each is the derivative of the
// other. Autograd goes through functions in reverse order, so what ran between the two does so in the backward pass as
// well.
TokenExchange::Arrival TokenExchange::start(const Tensor& rows, bool outward,
                                            std::shared_ptr<DeferredGradients> deferred) const {
  const auto flight = std::make_shared<Flight>();
  const auto take_off = [&] {
    *flight = send(rows, outward);
    return Forward{{rows.new_empty({0})}};
  };
  const auto finish_return = [*this, flight, outward](const Tensors& /*grads*/, const Tensors& /*saved*/) {
    return Tensors{land(*flight, !outward)};
  };
  const auto start_return = [*this, flight, outward, deferred = std::move(deferred)](const Tensors& grads,
                                                                                     const Tensors& /*saved*/) {
    *flight = send(grads[0], !outward);
    if (deferred) deferred->run();
    return Tensors{grads[0].new_empty({0})};
  };
  return [*this, flight, outward, start_return, link = differentiable({rows}, take_off, finish_return)] {
    return differentiable(link, [&] { return Forward{{land(*flight, outward)}}; }, start_return)[0];
  };
}

TokenExchange::Arrival TokenExchange::start_dispatch(const Tensor& x,
                                                     std::shared_ptr<DeferredGradients> deferred) const {
  return start(x, /*outward=*/true, std::move(deferred));
}

Choices TokenExchange::dispatch(const Choices& choices) const {
  // The ids ride along as floats, plus one, so that an unused slot's zeros mean "no expert".
  const Tensors parts = start_dispatch(at::cat({(choices.ids + 1).to(at::kFloat), choices.weights}, 1))().chunk(2, 1);
  return {parts[0].to(at::kLong) - 1, parts[1].contiguous()};
}

TokenExchange::Arrival TokenExchange::start_combine(const Tensor& results) const {
  return start(results, /*outward=*/false, nullptr);
}

}  // namespace rhea
