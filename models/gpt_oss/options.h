#pragma once

#include "rhea/framework/nn/mixture_of_experts.h"
#include "rhea/models/llama/options.h"

namespace rhea::gpt_oss {

struct Options : llama::Options {
  RouterOptions router;
  bool attention_bias = true;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a family has its own keys.
  void describe(Schema& s) {
    describe_stream(s);
    describe_heads(s);
    router.describe(s);
    s.field("attention_bias", attention_bias, "Biases on all four of attention's projections");
  }

  /// Each expert has ffn_dim hidden units.
  MixtureOptions mixture() const {
    MixtureOptions all{
        .router = router, .moe_inter_dim = hidden_dim(), .activation = activation, .expert_biases = true};
    all.router.logit_bias = true;
    return all;
  }
};

}  // namespace rhea::gpt_oss
