// Activation checkpointing: two ways to trade memory for a second computation, with unchanged results.
#pragma once

#include "rhea/framework/nn/context.h"

namespace rhea {

/// Runs `function` without keeping its activations, and runs it again in the backward pass, with the same random
/// numbers.
Tensor recompute_in_backward(const Tensor& x, const std::function<Tensor(const Tensor&)>& function);

/// Drops a block's activations that one memory-bound kernel can restore, and keeps those of products and attention.
class Recomputer {
 public:
  void add(const Tensor& activation, std::function<Tensor()> restore);

  /// Frees them, apart from any that the block hands on.
  void drop(const Tensors& outputs);
  void restore();

 private:
  struct Entry {
    Tensor activation;
    std::function<Tensor()> restore;
  };
  std::vector<Entry> entries_;
};

/// A layer's word that `restore` returns a new tensor equal to `activation`. `restore` must hold no autograd history.
inline void offer_to_recompute(const Context& context, const Tensor& activation, std::function<Tensor()> restore) {
  if (context.recomputer != nullptr) context.recomputer->add(activation, std::move(restore));
}

}  // namespace rhea
