#include "rhea/framework/nn/loss/logit_chunk.h"

#include <ATen/ATen.h>

#include "rhea/framework/nn/sequence_parallel.h"

namespace rhea {

Tensor LogitChunk::sum(const Tensor& x) const { return sum_over_ranks(x.sum(1), dims.tp); }

Tensor LogitChunk::at_labels(const Tensor& x) const {
  const Tensor column = labels - first_id;
  const Tensor nearest = column.clamp(0, x.size(1) - 1);
  return sum_over_ranks(x.gather(1, nearest.unsqueeze(1)).squeeze(1).masked_fill(column != nearest, 0), dims.tp);
}

Tensor LogitChunk::log_sum_exp() const {
  const Tensor largest = dims.tp.all_gather(logits.detach().amax(1).unsqueeze(0)).amax(0);
  return largest + sum((logits - largest.unsqueeze(1)).exp()).log();
}

Tensor LogitChunk::rows_of(const Tensor& sequences) const {
  return own_tokens(sequences, dims.cp).flatten(0, 1).narrow(0, first_token, labels.size(0));
}

}  // namespace rhea
