// Gemma 3's text model (Gemma Team 2025, arXiv:2503.19786). Each branch has a norm before and after it, every norm's
// gain is 1 + w, and five layers in six have a window and a RoPE of their own.
#include "rhea/models/llama/model.h"

#include <ATen/ATen.h>

#include "rhea/models/gemma3/options.h"

namespace rhea::gemma3 {
namespace {

constexpr NormGain kGain = NormGain::kOnePlusWeight;

AttentionShape attention_of(const Options& o, int64_t layer) {
  AttentionShape shape = o.attention(layer);
  shape.qk_norm = true;
  shape.qk_gain = kGain;
  shape.qkv_bias = shape.output_bias = o.attention_bias;
  shape.scale = 1 / std::sqrt(o.query_pre_attn_scalar);
  return shape;
}

class GemmaBlock final : public Block {
 public:
  GemmaBlock(const Scope& scope, const Options& o, int64_t layer, const Tensor& rope)
      : Block(scope),
        attention_norm_(add<RmsNorm>("attention_norm", o.dim, o.norm_eps, kGain)),
        attention_(add<Attention>("attention", attention_of(o, layer), rope, llama::kInit, llama::kInit)),
        post_attention_norm_(add<RmsNorm>("post_attention_norm", o.dim, o.norm_eps, kGain)),
        ffn_norm_(add<RmsNorm>("ffn_norm", o.dim, o.norm_eps, kGain)),
        feed_forward_(add<GatedMlp>("feed_forward", o.dim, o.mlp(), llama::kInit, llama::kInit)),
        post_ffn_norm_(add<RmsNorm>("post_ffn_norm", o.dim, o.norm_eps, kGain)) {}

  void forward(Residual& x, const Batch& batch) override {
    x += post_attention_norm_(attention_(attention_norm_(x), batch));
    x += post_ffn_norm_(feed_forward_(ffn_norm_(x)));
  }

 private:
  RmsNorm& attention_norm_;
  Attention& attention_;
  RmsNorm &post_attention_norm_, &ffn_norm_;
  GatedMlp& feed_forward_;
  RmsNorm& post_ffn_norm_;
};

class Gemma final : public llama::Transformer {
 public:
  using Options = gemma3::Options;

  static Schema::Choices<Options> flavors() {
    const auto sized = [](int64_t dim, int64_t layers, int64_t heads, int64_t kv_heads, int64_t head_size,
                          int64_t ffn_dim, int64_t vocab_size, int64_t window, double stretch, double scalar = 256) {
      const RopeOptions rope{
          .theta = 1e6, .scaling = {.factor = stretch}, .scaling_type = RopeOptions::ScalingType::kLinear};
      return Options{{.dim = dim,
                      .n_layers = layers,
                      .n_heads = heads,
                      .vocab_size = vocab_size,
                      .n_kv_heads = kv_heads,
                      .head_dim = head_size,
                      .ffn_dim = ffn_dim,
                      .norm_eps = 1e-6,
                      .rope = rope,
                      .tie_embeddings = true,
                      .sliding_window = window,
                      .full_attention_interval = 6,
                      .activation = Nonlinearity::kGeluTanh},
                     {.theta = 1e4},
                     scalar};
    };
    return {{"debugmodel", sized(256, 6, 4, 2, 64, 512, 2048, 64, 8, 64)},
            {"270m", sized(640, 18, 4, 1, 256, 2048, 262'144, 512, 1)},
            {"1b", sized(1152, 26, 4, 1, 256, 6912, 262'144, 512, 1)},
            {"4b", sized(2560, 34, 8, 4, 256, 10'240, 262'208, 1024, 8)},
            {"12b", sized(3840, 48, 16, 8, 256, 15'360, 262'208, 1024, 8)},
            {"27b", sized(5376, 62, 32, 16, 128, 21'504, 262'208, 1024, 8, 168)}};
  }

  // The embeddings' factor is rounded to the compute dtype, as it was in Gemma's own training.
  Gemma(const Scope& scope, const Options& o)
      : Transformer(scope, o, kGain),
        embedding_factor_(at::scalar_tensor(std::sqrt(o.dim), context().dtype).item<double>()) {
    const Tensor sliding_rope = rope_table(context(), o.attention().head_size, o.sliding_rope);
    for (int64_t layer = 0; layer < o.n_layers; ++layer)
      append<GemmaBlock>(o, layer, o.attention(layer).window ? sliding_rope : main_rope());
  }

  Residual before_blocks(const Batch& batch) override {
    return Residual(embedding()(batch.tokens) * embedding_factor_);
  }

 private:
  double embedding_factor_;
};

RHEA_REGISTER_MODEL("gemma3", Gemma);

}  // namespace
}  // namespace rhea::gemma3
