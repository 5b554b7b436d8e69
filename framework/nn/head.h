#pragma once

#include "rhea/framework/nn/embedding.h"
#include "rhea/framework/nn/loss/logit_chunk.h"
#include "rhea/framework/nn/matmul/matmul.h"
#include "rhea/kernels/cross_entropy/logit_cap.h"

namespace rhea {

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
