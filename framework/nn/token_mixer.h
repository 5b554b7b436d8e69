#pragma once

#include "rhea/framework/nn/linear.h"

namespace rhea {

/// A layer through which a token learns of the others in its document: attention, or a recurrent layer. It takes x and
/// gives its result as [tokens, dim], or a TP rank's share of those rows.
class TokenMixer : public Module {
 public:
  using Module::Module;

  /// Calls mix(). Throws InputError, with the layer's name, if the pass asks for something that it has not declared.
  Tensor operator()(const Activation& x, const Batch& batch);

 protected:
  struct Abilities {
    /// It lets no token learn of those in another of Batch::documents.
    bool follows_documents = false;

    /// Under context parallelism it gets only own_tokens(), and reaches the others through Batch::cp.
    bool shares_sequences = false;

    /// In sampling it gets only the new tokens, and keeps what it needs of the others in Batch::cache. If it does not,
    /// each token takes a pass over all the earlier ones.
    bool keeps_state = false;
  };

  virtual Abilities abilities() const { return {}; }
  virtual Tensor mix(const Activation& x, const Batch& batch) = 0;
};

}  // namespace rhea
