// Selective recomputation (`selective_ac_option: op`). Whole blocks are recomputed by parallel/recompute_block.h.
#pragma once

#include "rhea/framework/nn/context.h"

namespace rhea {

/// Drops a block's activations that one memory-bound kernel can restore, and keeps those of products and attention.
class Recomputer {
 public:
  void add(const Tensor& activation, std::function<Tensor()> restore);

  /// Frees them, apart from any that the block hands on, or has changed in place: restoring would undo the change.
  void drop(const Tensors& outputs);
  void restore();

 private:
  struct Entry {
    Tensor activation;
    int64_t version;
    std::function<Tensor()> restore;
  };
  std::vector<Entry> entries_;
};

/// A layer's word that `restore` returns a new tensor equal to `activation`. `restore` must hold no autograd history.
inline void offer_to_recompute(const Context& context, const Tensor& activation, std::function<Tensor()> restore) {
  if (context.recomputer != nullptr) context.recomputer->add(activation, std::move(restore));
}

}  // namespace rhea
