#pragma once

#include <functional>

#include "rhea/framework/nn/context.h"

namespace rhea {

/// The logits of some tokens. Under TP a rank has only some of the vocabulary's columns, so whatever spans a row is
/// taken by one of these methods, which are differentiable and give every rank the whole row's result, [tokens].
struct LogitChunk {
  Tensor logits;        ///< fp32 [tokens, columns], after the head's bias and cap.
  Tensor labels;        ///< int64 [tokens]. What a loss returns for a negative one is ignored.
  int64_t first_id;     ///< The token id of column 0.
  int64_t first_token;  ///< Of this rank's tokens.
  const ParallelDims& dims;

  /// Each row's sum of `x`, which is shaped like the logits.
  Tensor sum(const Tensor& x) const;

  /// Each row's element of `x` in the column of its label.
  Tensor at_labels(const Tensor& x) const;

  Tensor log_sum_exp() const;

  /// These tokens' rows of a tensor of whole sequences, [batch, length, ...], such as weights for the tokens.
  Tensor rows_of(const Tensor& sequences) const;
};

/// Returns each token's loss, [tokens]. Cross-entropy is `chunk.log_sum_exp() - chunk.at_labels(chunk.logits)`.
/// Gradients flow to the logits, and to any Weight::tensor() that the function takes itself.
using TokenLoss = std::function<Tensor(const LogitChunk& chunk)>;

}  // namespace rhea
