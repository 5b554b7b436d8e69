#include "rhea/framework/nn/token_mixer.h"

#include "rhea/framework/base/error.h"

namespace rhea {

Tensor TokenMixer::operator()(const Activation& x, const Batch& batch) {
  if (batch.cache != nullptr && !abilities().keeps_state) throw InputError(path(), " keeps no state for sampling");
  if (batch.cp.size() > 1) {
    if (!abilities().shares_sequences) {
      throw InputError("parallelism.context_parallel_degree ", batch.cp.size(),
                       " gives a rank only a part of each sequence, but ", path(), " needs whole ones");
    }
    PassState::current().has_crossed_ranks = true;
  }
  return mix(x, batch);
}

}  // namespace rhea
