#pragma once

#include "rhea/framework/nn/module.h"

namespace rhea {

/// The parameters of which several ranks of a pipeline have a copy, such as a tied embedding. Each copy gets the sum of
/// all their gradients, so they all take the same update and stay equal.
class SharedWeights {
 public:
  explicit SharedWeights(const Module& model);

  /// Every rank of the pipeline must call it, after its other reductions.
  void sum_gradients();

 private:
  struct Shared {
    Parameter* parameter;
    bool has_grad_here = false, has_grad_anywhere = false;  // As in the first step.
  };

  void agree_on_gradients();

  const Context& context_;
  std::vector<Shared> shared_;
  bool has_agreed_ = false;
};

}  // namespace rhea
