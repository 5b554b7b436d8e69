#pragma once

#include "rhea/models/llama/options.h"

namespace rhea::olmo {

struct Options : llama::Options {
  RopeOptions sliding_rope;
  bool attention_bias = false;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a family has its own keys.
  void describe(Schema& s) {
    describe_stream(s);
    describe_heads(s);
    s.section("sliding_rope", sliding_rope);
    s.field("attention_bias", attention_bias, "Biases on all four of attention's projections");
  }
};

}  // namespace rhea::olmo
