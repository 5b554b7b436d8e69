// All that changes while one micro-batch goes forward and backward through a model.
#pragma once

#include <functional>
#include <string>

#include "rhea/kernels/common/tensor.h"

namespace rhea {

class BlockRunner;
class KeyValueCache;
class Module;

/// A queue of weight gradients that are computed later.
///
/// A layer's backward pass has two halves. The gradient of its input is urgent, since all earlier layers wait for it.
/// The gradient of its weight is needed only by the optimizer, so it can fill idle time, or hide a collective.
class DeferredGradients {
 public:
  using Work = std::function<void(const Tensors& operands)>;

  /// `operands` are the tensors that `work` reads. `name` is for errors.
  void add(std::string name, Tensors operands, Work work);

  /// Runs the work in the order in which it was added, and lets go of each one's operands before the next.
  void run();

 private:
  struct Entry {
    std::string name;
    Tensors operands;
    Shape versions;
    Work work;
  };
  std::vector<Entry> entries_;
};

/// Selective recomputation (`selective_ac_option: op`). It drops a block's activations that one memory-bound kernel can
/// restore, and keeps those of matmuls and attention. Whole blocks are recomputed by parallel/recompute_block.h.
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

/// Each Pass has one, and makes it the thread's current one while it runs. So layers reach it even in a model that
/// calls its own blocks with a Batch of its own, and in the backward pass, which gets no Batch.
struct PassState {
  /// Outside any pass it is an idle state, in which layers train and nothing is sharded or recomputed.
  static PassState& current();

  class Scope {
   public:
    explicit Scope(PassState& state);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    PassState* outer_;
  };

  bool is_training = true;  ///< False in validation and sampling.
  Tensor token_weight;      ///< In a step: 1 / the number of its tokens that have a label, on all ranks.

  BlockRunner* block_runner = nullptr;    ///< Attaches sharding and recomputation at block boundaries.
  KeyValueCache* cache = nullptr;         ///< Set in sampling, as is Batch::cache.
  DeferredGradients* deferred = nullptr;  ///< Set while the backward pass leaves the weights' gradients for later.
  Recomputer* recomputer = nullptr;       ///< Set while a block runs whose cheap activations are to be dropped.

  /// A block that is recomputed runs twice. The second time, nobody reads the layer that it names in ends_with().
  enum class BlockRun : uint8_t { kOnly, kFirstOfTwo, kRecomputation };
  BlockRun block_run = BlockRun::kOnly;
  const Module* last_layer = nullptr;
  bool skips_last_layer = false;
  Tensor last_result;  ///< That layer leaves its result here, for a check of the declaration.

  /// Where the backward pass is to start besides the main loss, until carry_losses() takes them into the graph.
  struct PendingLoss {
    Tensor value, grad;
  };
  std::vector<PendingLoss> pending_losses;

  /// A layer sets this when it looks at the tokens of the other context-parallel ranks. A model in which none does
  /// would train on pieces of its sequences, and is refused.
  bool has_crossed_ranks = false;
};

/// A layer's word that `restore` returns a new tensor equal to `activation`. `restore` must hold no autograd history.
inline void offer_to_recompute(const Tensor& activation, std::function<Tensor()> restore) {
  if (Recomputer* recomputer = PassState::current().recomputer) recomputer->add(activation, std::move(restore));
}

}  // namespace rhea
