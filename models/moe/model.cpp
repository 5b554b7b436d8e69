// A Llama whose feed-forward layers are mixtures of experts.
#include "rhea/models/llama/model.h"

#include "rhea/models/moe/options.h"

namespace rhea::moe {
namespace {

class Moe final : public llama::Transformer {
 public:
  using Options = moe::Options;

  static Schema::Choices<Options> flavors() {
    const RopeOptions qwen_rope{.theta = 1e6};
    return {
        {"debugmodel",
         {{.dim = 256, .n_layers = 6, .n_heads = 16, .vocab_size = 2048},
          {.moe_inter_dim = 128, .num_shared_experts = 1}}},
        {"745m",
         {{.dim = 1024,
           .n_layers = 12,
           .n_heads = 8,
           .vocab_size = 50'304,
           .n_kv_heads = 4,
           .norm_eps = 1e-6,
           .rope = qwen_rope,
           .qk_norm = true},
          {.router = {.num_experts = 32, .top_k = 4}, .moe_inter_dim = 512}}},
        {"30b-a3b",
         {{.dim = 2048,
           .n_layers = 48,
           .n_heads = 32,
           .vocab_size = 151'936,
           .n_kv_heads = 4,
           .head_dim = 128,
           .ffn_dim = 6144,
           .norm_eps = 1e-6,
           .rope = qwen_rope,
           .qk_norm = true},
          {.router = {.num_experts = 128, .top_k = 8, .balance_loss_coeff = 1e-3, .load_balance_coeff = 0},
           .moe_inter_dim = 768}}},
    };
  }

  Moe(const Scope& scope, const Options& o) : Transformer(scope, o.transformer) {
    for (int64_t layer = 0; layer < o.transformer.n_layers; ++layer) {
      if (o.is_dense(layer)) {
        append_dense_block();
      } else {
        append_block<MixtureOfExperts>("moe", o.mixture);
      }
    }
  }
};

RHEA_REGISTER_MODEL("moe", Moe);

}  // namespace
}  // namespace rhea::moe
