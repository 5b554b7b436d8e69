#include "rhea/models/deepseek_v3/options.h"

#include "rhea/kernels/rms_norm/rms_norm.h"

namespace rhea::deepseek_v3 {

Schema::Choices<Options> flavors() {
  const auto sized = [](int64_t dim, int64_t layers, int64_t heads, int64_t ffn_dim, int64_t vocab_size,
                        const MixtureOptions& mixture) {
    const RopeOptions rope{.theta = 1e4,
                           .scaling = {.factor = 40, .original_max_position_embeddings = 4096},
                           .scaling_type = RopeOptions::ScalingType::kYarn,
                           .yarn = {.attention_factor = 1}};
    Options o{{.dim = dim,
               .n_layers = layers,
               .n_heads = heads,
               .vocab_size = vocab_size,
               .ffn_dim = ffn_dim,
               .norm_eps = 1e-6,
               .rope = rope},
              mixture};
    o.mixture.router.sigmoid = true;
    o.mixture.router.route_scale = 2.5;
    o.mixture.router.balance_loss_coeff = 1e-4;
    o.mscale_all_dim = 1;
    return o;
  };
  Options debug = sized(256, 4, 4, 512, 2048,
                        {{.num_experts = 8, .top_k = 2, .num_expert_groups = 4, .num_limited_groups = 2}, 128, 1});
  debug.q_lora_rank = 96;
  debug.kv_lora_rank = 64;
  debug.qk_nope_head_dim = debug.qk_rope_head_dim = 32;
  debug.v_head_dim = 48;
  debug.n_mtp_layers = 1;
  Options full = sized(7168, 61, 128, 18'432, 129'280,
                       {{.num_experts = 256, .top_k = 8, .num_expert_groups = 8, .num_limited_groups = 4}, 2048, 1});
  full.n_dense_layers = 3;
  full.q_lora_rank = 1536;
  full.n_mtp_layers = 1;
  return {{"debugmodel", debug},
          {"16b", sized(2048, 27, 16, 10'944, 102'400, {{.num_experts = 64, .top_k = 6}, 1408, 2})},
          {"671b", full}};
}

void Options::describe(Schema& s) {
  constexpr int kMostPredictions = 64;
  describe_stream(s);
  mixture.describe(s);
  mixture.activation = activation;
  s.field("n_dense_layers", n_dense_layers, "The first layers have an MLP of ffn_dim in place of experts").at_least(0);
  s.field("q_lora_rank", q_lora_rank, "Width of the queries' latent; null projects them directly")
      .between(1, kernels::kMaxNormWidth);
  s.field("kv_lora_rank", kv_lora_rank, "Width of the latent from which keys and values are made")
      .between(1, kernels::kMaxNormWidth);
  s.field("qk_nope_head_dim", qk_nope_head_dim, "Channels of a query or key head that are not rotated")
      .between(1, kernels::kMaxHeadSize);
  s.field("qk_rope_head_dim", qk_rope_head_dim, "Channels that are; all heads share this part of the key")
      .between(2, kernels::kMaxHeadSize);
  s.require(qk_rope_head_dim % 2 == 0, "qk_rope_head_dim", "must be even, but is ", qk_rope_head_dim);
  head_dim = qk_rope_head_dim;  // The width of RoPE's table.
  s.field("v_head_dim", v_head_dim, "Size of a value head").between(1, kernels::kMaxHeadSize);
  s.field("rope_interleave", rope_interleave, "Rotate neighbouring channels together, and not those half a head apart");
  s.field("mscale_all_dim", mscale_all_dim, "Scores are multiplied by (1 + 0.1 x this x ln(rope_scaling.factor))^2")
      .in_fp32()
      .at_least(0);
  s.field("n_mtp_layers", n_mtp_layers, "Further tokens that multi-token prediction trains on, each with a block")
      .between(0, kMostPredictions);
  s.field("mtp_loss_coeff", mtp_loss_coeff, "Weight of their mean loss; the log's `mtp_loss` is their sum")
      .in_fp32()
      .at_least(0);
}

}  // namespace rhea::deepseek_v3
