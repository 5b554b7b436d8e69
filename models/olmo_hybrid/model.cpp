// OLMo Hybrid: OLMo 3 with a Gated DeltaNet in place of each window. Those blocks have their norms before the branches,
// and beta reaches 2.
#include "rhea/models/common/hybrid.h"
#include "rhea/models/olmo/block.h"

namespace rhea::olmo_hybrid {
namespace {

struct OlmoHybrid final : llama::Transformer {
  using Options = hybrid::Options;

  OlmoHybrid(const Scope& scope, const Options& o) : Transformer(scope, o) {
    AttentionShape attention = o.attention();
    attention.qkv_bias = attention.output_bias = o.attention_bias;
    DeltaNetShape delta_net = o.delta_net;
    delta_net.norm_eps = 1e-5;
    for (int64_t layer = 0; layer < o.n_layers; ++layer) {
      if (o.has_full_attention(layer)) {
        append<olmo::OlmoBlock>(o, attention, main_rope());
      } else {
        append<llama::TransformerBlock<GatedMlp>>(o, delta_net, main_rope(), llama::kInit, "feed_forward", o.mlp());
      }
    }
  }

  static Schema::Choices<Options> flavors() {
    const auto sized = [](int64_t dim, int64_t layers, int64_t heads, int64_t ffn_dim, int64_t vocab_size) {
      const int64_t key_size = 3 * dim / 4 / heads;
      return Options{
          {.dim = dim,
           .n_layers = layers,
           .n_heads = heads,
           .vocab_size = vocab_size,
           .ffn_dim = ffn_dim,
           .norm_eps = 1e-6,
           .rope = {.theta = 1e4},
           .full_attention_interval = 4},
          {.key_heads = heads, .value_heads = heads, .key_size = key_size, .value_size = 2 * key_size, .max_beta = 2}};
    };
    return {{"debugmodel", sized(256, 4, 4, 512, 2048)}, {"7b", sized(3840, 32, 30, 11'008, 100'352)}};
  }
};

RHEA_REGISTER_MODEL("olmo_hybrid", OlmoHybrid);

}  // namespace
}  // namespace rhea::olmo_hybrid
