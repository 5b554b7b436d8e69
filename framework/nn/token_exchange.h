#pragma once

#include "rhea/framework/nn/deferred_gradients.h"
#include "rhea/framework/nn/router.h"
#include "rhea/kernels/routing/routing.h"

namespace rhea {

/// One round trip of tokens to the expert-parallel ranks. A token travels once to each rank that holds any of its
/// experts, so a message never needs more slots than there are tokens.
class TokenExchange {
 public:
  /// Exact messages read their sizes on the host. Fixed ones do not.
  TokenExchange(const Context& context, const Tensor& ids, int64_t experts_per_rank);

  /// Returns the rows that reach this rank, with zeros in unused slots.
  Tensor dispatch(const Tensor& x) const;
  Choices dispatch(const Choices& choices) const;

  /// The same, with work to hide behind. `meanwhile` runs while the rows travel. While their gradient travels back,
  /// `put_off` runs, and then the backward pass of `meanwhile`.
  Tensor dispatch(const Tensor& x, const std::function<void()>& meanwhile,
                  std::shared_ptr<DeferredGradients> put_off) const;

  /// Adds up, for each of this rank's tokens, the rows that the ranks return for it.
  Tensor combine(const Tensor& results) const;

  bool is_exact() const { return is_exact_; }

  /// The choices for which there was no slot.
  const Tensor& dropped() const { return slots_.dropped; }

 private:
  class Flight;

  // The two all-to-alls, outside autograd. Each is the derivative of the other.
  Flight send_out(const Tensor& x) const;
  Flight send_back(const Tensor& rows) const;
  Tensor sum_by_token(const Tensor& returned) const { return kernels::sum_rows(returned, slots_.slot_of_token); }

  Mesh ep_;
  bool is_exact_ = false;
  kernels::RankSlots slots_;
  Shape sent_, received_;
};

}  // namespace rhea
