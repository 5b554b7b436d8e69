#pragma once

#include "rhea/framework/nn/experts.h"
#include "rhea/framework/nn/gated_mlp.h"

namespace rhea {

struct MixtureOptions {
  RouterOptions router;
  int64_t moe_inter_dim = 256, num_shared_experts = 0;

  void describe(Schema& s);
};

/// Routed SwiGLU experts, and optionally shared ones that every token takes. Each TP rank routes its own tokens.
class MixtureOfExperts : public Module {
 public:
  MixtureOfExperts(const Scope& scope, int64_t dim, const MixtureOptions& options, Init input_init, Init output_init);

  Tensor operator()(const Tensor& x, const Batch& batch);

  /// Ends a step, and returns doubles: the number of experts, the choices dropped, and each expert's load.
  Tensor end_step(const Tensor& skip) const;
  int64_t statistics_size() const { return 2 + options_.router.num_experts; }

  const Router& router() const { return router_; }
  double flops_per_token(int64_t length) const override;

 private:
  Tensor routed(const Tensor& x, const Choices& choices);

  int64_t dim_;
  MixtureOptions options_;
  Router& router_;
  Experts& experts_;
  GatedMlp* shared_ = nullptr;
  Tensor dropped_;
};

std::vector<const MixtureOfExperts*> sparse_layers(const Module& model);

}  // namespace rhea
