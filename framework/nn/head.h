#pragma once

#include <functional>

#include "rhea/framework/nn/embedding.h"
#include "rhea/framework/nn/matmul/matmul.h"
#include "rhea/kernels/cross_entropy/logit_cap.h"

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

struct HeadObjective;

/// The projection to the vocabulary, with the loss. TP ranks share the vocabulary.
///
/// It takes the tokens a chunk at a time through the logits, the loss and both gradients, so that the full logits never
/// exist. That is why the loss's own gradient is needed in advance.
class Head : public Module {
 public:
  struct Form {
    LogitCap cap;
    bool bias = false;
    TokenLoss loss;  ///< The main loss, in training and validation. By default the fused cross-entropy.
  };

  Head(const Scope& scope, int64_t vocab_size, int64_t dim, Init init) : Head(scope, vocab_size, dim, init, {}) {}
  Head(const Scope& scope, int64_t vocab_size, int64_t dim, Init init, Form form);

  /// Shares the embedding's table.
  Head(const Scope& scope, Embedding& tied_to) : Head(scope, tied_to, {}) {}
  Head(const Scope& scope, Embedding& tied_to, Form form);
  Head(const Scope& scope, Weight& table, Form form);

  /// Before the first step, for a model whose cap shows only when it runs.
  void set_cap(LogitCap cap) { form_.cap = cap; }

  /// One more use of the head: adds to `loss` that of predicting `labels` from `hidden`, by `function` or else by
  /// cross-entropy. labels: [batch, length], of whole sequences; negative ones are ignored.
  void add_to(const NamedLoss& loss, const Tensor& hidden, const Tensor& labels, const Batch& batch,
              const TokenLoss& function = {});

  struct Loss {
    Tensor sum;          ///< fp32 scalar: this rank's part of the sum over the tokens.
    Tensor grad_hidden;  ///< Of grad_scale * the whole sum, and of the z-loss.
  };

  /// The main loss, which the trainer takes. Without the batch's `grad_scale`, it takes no gradient.
  Loss loss(const Tensor& hidden, const Batch& batch);

  /// fp32 [tokens, vocabulary], for sampling on one rank.
  Tensor logits(const Tensor& hidden) const;

  Weight& weight() const { return weight_; }
  Weight* bias() const { return bias_; }  ///< Null without one.
  int64_t vocab_size() const { return weight_.parameters()[0].master.global_shape()[0]; }
  double flops_per_token(int64_t length) const override;

 private:
  struct Sums {
    Loss loss;
    Tensor z;  // With a z-loss: the same sum of the squared log-sum-exp.
  };

  void add_extras();
  void with_weights(const std::function<void()>& use) const;
  Sums by_chunks(const Tensor& hidden, const Tensor& labels, const HeadObjective& objective);

  Weight& weight_;
  Form form_;
  Weight* bias_ = nullptr;
  std::optional<NamedLoss> z_loss_;
  std::unique_ptr<Matmul> matmul_;
};

}  // namespace rhea
