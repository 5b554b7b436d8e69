#pragma once

#include "rhea/framework/nn/module.h"

namespace rhea {

struct RouterOptions {
  int64_t num_experts = 8, top_k = 2;
  bool sigmoid = false, route_norm = true;
  double route_scale = 1;
  double balance_loss_coeff = 0, z_loss_coeff = 0, load_balance_coeff = 1e-3;
  int64_t num_expert_groups = 1, num_limited_groups = 1;
  bool logit_bias = false;  ///< A learned one. It is the model's to set, and has no key here.

  void describe(Schema& s);
};

/// Each token's experts, and the weights of their outputs.
struct Choices {
  Tensor ids;      ///< int64 [tokens, top_k]. Padding has -1, and goes to no expert.
  Tensor weights;  ///< fp32, likewise.
};

/// Picks each token's experts from fp32 scores, and keeps their loads even.
///
/// Its two losses are NamedLosses, and the balance is taken within each sequence. So their weight depends neither on
/// the mesh, nor on accumulation, nor on the loss scale.
class Router : public Module {
 public:
  Router(const Scope& scope, int64_t dim, const RouterOptions& options, Init init);

  Choices operator()(const Tensor& x, const Batch& batch);

  /// Returns how many tokens of the step, on all ranks, chose each expert. Moves the bias, unless `skip` is set.
  Tensor end_step(const Tensor& skip) const;

  /// Added to the scores for the choice, and not for the weights.
  const Tensor& bias() const { return bias_; }

  double flops_per_token(int64_t length) const override;

 private:
  Tensor logits_of(const Tensor& x);
  Tensor balance_loss(const Tensor& scores, const Tensor& chosen, const Batch& batch) const;

  RouterOptions options_;
  Weight& weight_;
  Weight* logit_bias_ = nullptr;
  Tensor bias_, load_;
  std::optional<NamedLoss> balance_loss_, z_loss_;
};

}  // namespace rhea
