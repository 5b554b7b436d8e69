// Qwen3.5 and Qwen3-Next. Three layers in four are Gated DeltaNets. The fourth has attention with an output gate, a
// norm on each query and key head, and RoPE on a quarter of their channels.
// The norms around the layers have the gain 1 + w.
#include "rhea/models/qwen3_5/options.h"

namespace rhea::qwen3_5 {
namespace {

constexpr NormGain kGain = NormGain::kOnePlusWeight;

llama::MixerShape mixer_of(const hybrid::Options& o, int64_t layer) {
  if (!o.has_full_attention(layer)) return o.delta_net;
  AttentionShape shape = o.attention();
  shape.qk_norm = shape.output_gate = true;
  shape.qk_gain = kGain;
  shape.qkv_bias = shape.output_bias = o.attention_bias;
  return shape;
}

struct Qwen final : llama::Transformer {
  using Options = qwen3_5::Options;

  Qwen(const Scope& scope, const Options& options) : Transformer(scope, options.transformer, kGain) {
    const hybrid::Options& o = options.transformer;
    for (int64_t layer = 0; layer < o.n_layers; ++layer) {
      const Init deep = llama::deep_init(layer);
      if (options.has_experts(layer)) {
        append<llama::TransformerBlock<MixtureOfExperts>>(o, mixer_of(o, layer), main_rope(), deep, "moe",
                                                          options.mixture, kGain);
      } else {
        append<llama::TransformerBlock<GatedMlp>>(o, mixer_of(o, layer), main_rope(), deep, "feed_forward", o.mlp(),
                                                  kGain);
      }
    }
  }

  static Options sized(int64_t dim, int64_t layers, int64_t heads, int64_t kv_heads, int64_t ffn_dim,
                       int64_t value_heads, bool tied) {
    return {{{.dim = dim,
              .n_layers = layers,
              .n_heads = heads,
              .vocab_size = 248'320,
              .n_kv_heads = kv_heads,
              .head_dim = 256,
              .ffn_dim = ffn_dim,
              .norm_eps = 1e-6,
              .rope = {.theta = 1e7},
              .tie_embeddings = tied,
              .full_attention_interval = 4,
              .partial_rotary_factor = 0.25},
             {.value_heads = value_heads}}};
  }

  static Schema::Choices<Options> flavors() {
    Options debug = sized(256, 4, 4, 2, 512, 4, true);
    debug.transformer.vocab_size = 2048;
    debug.transformer.head_dim = 64;
    debug.transformer.delta_net = {.key_heads = 2, .value_heads = 4, .key_size = 64, .value_size = 64};
    Options sparse = sized(2048, 40, 16, 2, 512, 32, false);
    sparse.use_experts = true;
    sparse.mixture.router.num_experts = 256;
    sparse.mixture.router.top_k = 8;
    sparse.mixture.moe_inter_dim = sparse.mixture.gated_shared_dim = 512;
    return {{"debugmodel", debug},
            {"0.8b", sized(1024, 24, 8, 2, 3584, 16, true)},
            {"9b", sized(4096, 32, 16, 4, 12'288, 32, false)},
            {"35b-a3b", sparse}};
  }
};

RHEA_REGISTER_MODEL("qwen3_5", Qwen);

}  // namespace
}  // namespace rhea::qwen3_5
