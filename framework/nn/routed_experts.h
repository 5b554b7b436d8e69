#pragma once

#include "rhea/framework/nn/experts.h"

namespace rhea {

/// Experts, with the way of each token to the ranks that hold its `top_k` of them, and back.
class RoutedExperts : public Experts {
 public:
  template <class... Args>
  RoutedExperts(const Scope& scope, int64_t top_k, Args&&... args)
      : Experts(scope, std::forward<Args>(args)...), top_k_(top_k) {}

  /// The weighted sum of all of each token's experts. `meanwhile` is other work, which hides the way back.
  Tensor route(const Tensor& x, const Choices& choices, const std::function<void()>& meanwhile = {});

  bool has_exact_dispatch() const;

  /// fp64 [1]: the choices for which all ranks have had no room since the last call.
  Tensor take_dropped() const;

  double flops_per_token(int64_t length) const override;

 private:
  Tensor new_count() const;

  int64_t top_k_;
  Tensor dropped_ = new_count();
};

}  // namespace rhea
