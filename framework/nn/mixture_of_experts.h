#pragma once

#include "rhea/framework/nn/metric_table.h"
#include "rhea/framework/nn/mlp.h"
#include "rhea/framework/nn/routed_experts.h"

namespace rhea {

struct MixtureOptions {
  RouterOptions router;
  int64_t moe_inter_dim = 256, num_shared_experts = 0;
  Nonlinearity activation = Nonlinearity::kSilu;  ///< These two are the model's to set, and have no key here.
  bool expert_biases = false;

  /// So is this: if above 0, the hidden units of one shared expert, whose result is multiplied by sigmoid(x . w).
  int64_t gated_shared_dim = 0;

  void describe(Schema& s);
};

/// y = experts(x, router(x)) + shared(x), for x of [tokens, dim]: routed gated experts, and optionally shared ones
/// that every token takes. Each TP rank routes its own tokens.
class MixtureOfExperts : public Module, public StepHook {
 public:
  MixtureOfExperts(const Scope& scope, int64_t dim, const MixtureOptions& options, Init input_init, Init output_init);

  Tensor operator()(const Tensor& x, const Batch& batch);

  void start_step() const override {}

  /// The statistics are the number of experts, the choices dropped, and each expert's load.
  Tensor end_step(const Tensor& skip) const override;
  int64_t statistics_size() const override { return 2 + options_.router.num_experts; }
  void add_to_metrics(std::span<const double> statistics, StepMetrics& metrics) const override;

  const Router& router() const { return router_; }

 private:
  MixtureOptions options_;
  Router& router_;
  RoutedExperts& experts_;
  GatedMlp* shared_ = nullptr;
  Linear* shared_gate_ = nullptr;
};

}  // namespace rhea
