#pragma once

#include "rhea/models/llama/options.h"

namespace rhea::gemma3 {

struct Options : llama::Options {
  RopeOptions sliding_rope{.theta = 1e4};
  double query_pre_attn_scalar = 256;
  bool attention_bias = false;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a family has its own keys.
  void describe(Schema& s) {
    describe_stream(s);
    describe_heads(s);
    s.section("sliding_rope", sliding_rope);
    s.field("query_pre_attn_scalar", query_pre_attn_scalar, "Scores are divided by its square root").in_fp32().above(0);
    s.field("attention_bias", attention_bias, "Biases on all four of attention's projections");
  }
};

}  // namespace rhea::gemma3
