// OLMo 2 (OLMo Team 2024, arXiv:2501.00656). OLMo 3 adds a window to three layers in four, and RoPE's scaling leaves
// those alone.
#include "rhea/models/olmo/block.h"
#include "rhea/models/olmo/options.h"

namespace rhea::olmo {
namespace {

AttentionShape attention_of(const Options& o, int64_t layer) {
  AttentionShape shape = o.attention(layer);
  shape.qkv_bias = shape.output_bias = o.attention_bias;
  return shape;
}

struct Olmo : llama::Transformer {
  using Options = olmo::Options;

  Olmo(const Scope& scope, const Options& o) : Transformer(scope, o) {
    const Tensor sliding_rope = rope_table(context(), o.attention().head_size, o.sliding_rope);
    for (int64_t layer = 0; layer < o.n_layers; ++layer)
      append<OlmoBlock>(o, attention_of(o, layer), o.attention(layer).window ? sliding_rope : main_rope());
  }

  static Options sized(int64_t dim, int64_t layers, int64_t heads, int64_t kv_heads, int64_t ffn_dim,
                       int64_t vocab_size) {
    return {{.dim = dim,
             .n_layers = layers,
             .n_heads = heads,
             .vocab_size = vocab_size,
             .n_kv_heads = kv_heads,
             .ffn_dim = ffn_dim,
             .norm_eps = 1e-6}};
  }
};

struct Olmo2 final : Olmo {
  using Olmo::Olmo;

  static Schema::Choices<Options> flavors() {
    return {{"debugmodel", sized(256, 4, 4, 2, 512, 2048)},
            {"1b", sized(2048, 16, 16, 16, 8192, 100'352)},
            {"7b", sized(4096, 32, 32, 32, 11'008, 100'352)},
            {"13b", sized(5120, 40, 40, 40, 13'824, 100'352)},
            {"32b", sized(5120, 64, 40, 8, 27'648, 100'352)}};
  }
};

struct Olmo3 final : Olmo {
  using Olmo::Olmo;

  static Schema::Choices<Options> flavors() {
    const auto with_window = [](Options o, int64_t window) {
      o.sliding_window = window;
      o.full_attention_interval = 4;
      o.rope = {.scaling = {.factor = 8}, .scaling_type = RopeOptions::ScalingType::kYarn};
      return o;
    };
    return {{"debugmodel", with_window(sized(256, 4, 4, 2, 512, 2048), 64)},
            {"7b", with_window(sized(4096, 32, 32, 32, 11'008, 100'278), 4096)},
            {"32b", with_window(sized(5120, 64, 40, 8, 27'648, 100'278), 4096)}};
  }
};

RHEA_REGISTER_MODEL("olmo2", Olmo2);
RHEA_REGISTER_MODEL("olmo3", Olmo3);

}  // namespace
}  // namespace rhea::olmo
