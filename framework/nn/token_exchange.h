#pragma once

#include "rhea/framework/nn/context.h"
#include "rhea/framework/nn/router.h"
#include "rhea/kernels/routing/routing.h"

namespace rhea {

/// One round trip of tokens to the expert-parallel ranks. A token travels once to each rank that holds any of its
/// experts, so a message never needs more slots than there are tokens.
class TokenExchange {
 public:
  /// Exact messages read their sizes on the host. Fixed ones do not.
  TokenExchange(const Context& context, const Tensor& ids, int64_t experts_per_rank);

  /// Waits for an all-to-all, and returns its result. Whatever runs between the start and this call hides the transfer.
  /// In the backward pass it runs in the same place, and hides the gradient's transfer.
  using Arrival = std::function<Tensor()>;

  /// The result is the rows that reach this rank, with zeros in unused slots. `deferred` also runs while their gradient
  /// travels back.
  Arrival start_dispatch(const Tensor& x, std::shared_ptr<DeferredGradients> deferred = {}) const;
  Choices dispatch(const Choices& choices) const;

  /// The result is, for each of this rank's tokens, the sum of the rows that the ranks return for it.
  Arrival start_combine(const Tensor& results) const;

  /// Whether messages have just the tokens that are sent, which the host must then count.
  static bool is_exact_for(const Context& context, int64_t top_k, int64_t experts_per_rank);
  bool is_exact() const { return is_exact_; }

  /// The choices for which there was no slot.
  const Tensor& dropped() const { return slots_.dropped; }

 private:
  class Flight;

  // An all-to-all outside autograd: outward to the experts, or back. Each is the derivative of the other.
  Flight send(const Tensor& rows, bool outward) const;
  Tensor land(Flight& flight, bool outward) const;

  Arrival start(const Tensor& rows, bool outward, std::shared_ptr<DeferredGradients> deferred) const;

  Mesh ep_;
  bool is_exact_ = false;
  kernels::RankSlots slots_;
  Shape sent_, received_;
};

}  // namespace rhea
