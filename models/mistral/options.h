#pragma once

#include "rhea/framework/nn/mixture_of_experts.h"
#include "rhea/models/llama/options.h"

namespace rhea::mistral {

struct Options : llama::Options {
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a family has its own keys.
  void describe(Schema& s) {
    describe_stream(s);
    describe_heads(s);
  }
};

struct MixtralOptions {
  Options transformer;
  RouterOptions router;

  void describe(Schema& s) {
    transformer.describe(s);
    router.describe(s);
  }

  MixtureOptions mixture() const {
    return {.router = router, .moe_inter_dim = transformer.hidden_dim(), .activation = transformer.activation};
  }
};

}  // namespace rhea::mistral
