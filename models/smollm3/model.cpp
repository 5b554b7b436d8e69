// SmolLM3 (Bakouch et al. 2025): a Llama in which every fourth layer has no RoPE.
#include "rhea/models/llama/model.h"

#include "rhea/models/smollm3/options.h"

namespace rhea::smollm3 {
namespace {

struct SmolLm3 final : llama::Transformer {
  using Options = smollm3::Options;

  static Schema::Choices<Options> flavors() {
    const auto sized = [](int64_t dim, int64_t layers, int64_t heads, int64_t kv_heads, int64_t ffn_dim,
                          int64_t vocab_size) {
      return Options{{.dim = dim,
                      .n_layers = layers,
                      .n_heads = heads,
                      .vocab_size = vocab_size,
                      .n_kv_heads = kv_heads,
                      .ffn_dim = ffn_dim,
                      .norm_eps = 1e-6,
                      .rope = {.theta = 5e6},
                      .tie_embeddings = true}};
    };
    return {{"debugmodel", sized(256, 4, 4, 2, 512, 2048)}, {"3b", sized(2048, 36, 16, 4, 11'008, 128'256)}};
  }

  SmolLm3(const Scope& scope, const Options& o) : Transformer(scope, o) {
    const Tensor no_rope = rope_table(context(), 0, {});
    for (int64_t layer = 0; layer < o.n_layers; ++layer) {
      append<llama::TransformerBlock<GatedMlp>>(o, o.attention(layer), o.has_rope(layer) ? main_rope() : no_rope,
                                                llama::deep_init(layer), "feed_forward", o.mlp());
    }
  }
};

RHEA_REGISTER_MODEL("smollm3", SmolLm3);

}  // namespace
}  // namespace rhea::smollm3
