#pragma once

#include "rhea/framework/nn/embedding.h"

namespace rhea {

/// The projection to the vocabulary, with the cross-entropy loss. TP ranks share the vocabulary.
class Head : public Module {
 public:
  Head(const Scope& scope, int64_t vocab_size, int64_t dim, Init init);

  /// Shares the embedding's table.
  Head(const Scope& scope, Embedding& tied_to);

  struct Loss {
    Tensor sum;          ///< fp32 scalar: this rank's part of the sum over the tokens.
    Tensor grad_hidden;  ///< Of grad_scale * the whole sum.
  };

  /// Takes the tokens a chunk at a time through the logits, the loss and both gradients, so that the full logits never
  /// exist. That is why the loss's own gradient, `grad_scale`, is needed in advance. Without it, only the loss is
  /// taken. labels: one for each token of the whole sequences; negative ones are ignored.
  /// chunk_tokens: 0 chooses by the vocabulary's size.
  Loss loss(const Tensor& hidden, const Tensor& labels, const OptionalTensor& grad_scale, int64_t chunk_tokens = 0);

  /// fp32 [tokens, vocabulary], for sampling on one rank.
  Tensor logits(const Tensor& hidden) const;

  Weight& weight() const { return weight_; }
  int64_t vocab_size() const { return weight_.parameters()[0].master.global_shape()[0]; }
  double flops_per_token(int64_t length) const override;

 private:
  OptionalTensor whole_log_sum_exp(const Tensor& logits) const;

  Weight& weight_;
};

}  // namespace rhea
