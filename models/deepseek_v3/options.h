#pragma once

#include "rhea/framework/nn/mixture_of_experts.h"
#include "rhea/models/llama/options.h"

namespace rhea::deepseek_v3 {

struct Options : llama::Options {
  MixtureOptions mixture;
  int64_t n_dense_layers = 1;
  std::optional<int64_t> q_lora_rank;
  int64_t kv_lora_rank = 512, qk_nope_head_dim = 128, qk_rope_head_dim = 64, v_head_dim = 128;
  bool rope_interleave = true;
  double mscale_all_dim = 0;
  int64_t n_mtp_layers = 0;
  double mtp_loss_coeff = 0.3;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a family has its own keys.
  void describe(Schema& s);
};

Schema::Choices<Options> flavors();

}  // namespace rhea::deepseek_v3
