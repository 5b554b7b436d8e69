#pragma once

#include "rhea/framework/nn/router.h"

namespace rhea {

/// The SwiGLU experts that this rank holds. `w13` is [2 * experts, hidden, dim], each expert's gate matrix before its
/// up matrix, so that one grouped product serves both while optimizers still see them apart.
class Experts : public Module {
 public:
  Experts(const Scope& scope, int64_t count, int64_t dim, int64_t hidden, Init input_init, Init output_init);

  /// The weighted sum of each token's experts, leaving out those of other ranks. Ids are global.
  Tensor operator()(const Tensor& x, const Choices& choices);

  int64_t local_count() const { return local_count_; }

 private:
  Tensor gate_up(const Tensor& stacked) const { return stacked.view({local_count_, -1, stacked.size(2)}); }

  int64_t local_count_;
  Weight &gate_up_, &down_;
};

}  // namespace rhea
