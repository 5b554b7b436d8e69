#pragma once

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

  /// Adds up, for each of this rank's tokens, the rows that the ranks return for it.
  Tensor combine(const Tensor& results) const;

  bool is_exact() const { return is_exact_; }

  /// The choices for which there was no slot.
  const Tensor& dropped() const { return slots_.dropped; }

 private:
  // The two all-to-alls, outside autograd. Each is the derivative of the other.
  Tensor dispatch_rows(const Tensor& x) const;
  Tensor combine_rows(const Tensor& rows) const;

  Mesh ep_;
  bool is_exact_ = false;
  kernels::RankSlots slots_;
  Shape sent_, received_;
};

}  // namespace rhea
