// gpt-oss (OpenAI 2025, arXiv:2508.10925). Attention has sinks, and a short window in every second layer. Every MLP is
// a mixture of experts with a clamped SwiGLU. All products but the head's have biases.
#include "rhea/models/llama/model.h"

#include "rhea/models/gpt_oss/options.h"

namespace rhea::gpt_oss {
namespace {

AttentionShape attention_of(const Options& o, int64_t layer) {
  AttentionShape shape = o.attention(layer);
  shape.qkv_bias = shape.output_bias = o.attention_bias;
  shape.sinks = true;
  return shape;
}

class GptOssBlock final : public Block {
 public:
  GptOssBlock(const Scope& scope, const Options& o, int64_t layer, const Tensor& rope)
      : Block(scope),
        attention_norm_(add<RmsNorm>("attention_norm", o.dim, o.norm_eps)),
        attention_(add<Attention>("attention", attention_of(o, layer), rope, llama::kInit, llama::deep_init(layer))),
        ffn_norm_(add<RmsNorm>("ffn_norm", o.dim, o.norm_eps)),
        moe_(add<MixtureOfExperts>("moe", o.dim, o.mixture(), llama::kInit, llama::deep_init(layer))) {}

  void forward(Residual& x, const Batch& batch) override {
    x += attention_(attention_norm_.for_linear(x), batch);
    x += moe_(ffn_norm_(x), batch);
  }

  std::string branch_outputs() const override { return llama::kBranchOutputs; }

 private:
  RmsNorm& attention_norm_;
  Attention& attention_;
  RmsNorm& ffn_norm_;
  MixtureOfExperts& moe_;
};

struct GptOss final : llama::Transformer {
  using Options = gpt_oss::Options;

  static Schema::Choices<Options> flavors() {
    const auto sized = [](int64_t dim, int64_t layers, int64_t heads, int64_t experts, int64_t vocab_size,
                          int64_t window) {
      const RopeOptions rope{.theta = 150'000,
                             .scaling = {.factor = 32, .original_max_position_embeddings = 4096},
                             .scaling_type = RopeOptions::ScalingType::kYarn,
                             .yarn = {.truncate = false}};
      return Options{{.dim = dim,
                      .n_layers = layers,
                      .n_heads = heads,
                      .vocab_size = vocab_size,
                      .n_kv_heads = std::max<int64_t>(heads / 8, 2),
                      .head_dim = 64,
                      .ffn_dim = dim,
                      .rope = rope,
                      .sliding_window = window,
                      .full_attention_interval = 2,
                      .activation = Nonlinearity::kClampedSilu},
                     {.num_experts = experts, .top_k = 4, .balance_loss_coeff = 1e-3, .load_balance_coeff = 0}};
    };
    return {{"debugmodel", sized(256, 4, 4, 8, 2048, 32)},
            {"20b", sized(2880, 24, 64, 32, 201'088, 128)},
            {"120b", sized(2880, 36, 64, 128, 201'088, 128)}};
  }

  GptOss(const Scope& scope, const Options& o) : Transformer(scope, o) {
    for (int64_t layer = 0; layer < o.n_layers; ++layer) append<GptOssBlock>(o, layer, main_rope());
  }
};

RHEA_REGISTER_MODEL("gpt_oss", GptOss);

}  // namespace
}  // namespace rhea::gpt_oss
