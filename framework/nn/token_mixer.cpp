#include "rhea/framework/nn/token_mixer.h"

#include "rhea/framework/base/error.h"

namespace rhea {

Tensor TokenMixer::operator()(const Activation& x, const Batch& batch) {
  if (batch.cache != nullptr && !abilities().keeps_state) throw InputError(path(), " keeps no state for sampling");
  if (batch.documents && !abilities().follows_documents)
    throw InputError("the data has documents, and ", path(), " does not declare that it follows them");
  if (batch.cp.size() > 1) {
    if (!abilities().shares_sequences) {
      throw InputError("parallelism.context_parallel_degree ", batch.cp.size(),
                       " gives a rank only a part of each sequence, but ", path(), " needs whole ones");
    }
    PassState::current().has_crossed_ranks = true;
  }
  Tensor y = mix(x, batch);
  if (y.dim() != 2 || y.size(0) != x.carrier().size(0)) {
    throw Error(path(), " got ", x.carrier().sizes(), ", but gave ", y.sizes(),
                ". Under TP, a mixer takes and gives a rank's share of the tokens: see gather_tokens().");
  }
  return y;
}

}  // namespace rhea
