// OLMo 2 (OLMo Team 2024, arXiv:2501.00656) has its norms after the branches, and normalises queries and keys across
// all heads at once. OLMo 3 adds a window to three layers in four, and RoPE's scaling leaves those alone.
#include "rhea/models/llama/model.h"

#include <ATen/ATen.h>

#include "rhea/framework/compile/compile.h"
#include "rhea/framework/nn/sequence_parallel.h"
#include "rhea/models/olmo/options.h"

namespace rhea::olmo {
namespace {

const auto sum_of_squares = compile(
    [](const Tensor& x) {
      const Tensor wide = x.to(at::kFloat);
      return (wide * wide).sum(-1, /*keepdim=*/true);
    },
    "sum_of_squares");

const auto normalised = compile([](const Tensor& x, const Tensor& squares, const Tensor& gain, double width,
                                   double eps) { return (x * (squares / width + eps).rsqrt() * gain).to(x.dtype()); },
                                "normalised");

/// An RMS norm over all heads of a token. TP ranks each hold some of the heads, and add up their squares.
class WideNorm final : public Module {
 public:
  WideNorm(const Scope& scope, int64_t width, double eps)
      : Module(scope),
        width_(static_cast<double>(width)),
        eps_(eps),
        gain_(add_weight({{"weight", {width}, Role::kVector, Init::constant(1), 0}})) {}

  Tensor operator()(const Tensor& heads) {
    const Tensor x = heads.flatten(2);
    return normalised(x, sum_over_ranks(sum_of_squares(x), tp()), gain_.tensor(), width_, eps_).view_as(heads);
  }

 private:
  double width_, eps_;
  Weight& gain_;
};

AttentionShape attention_of(const Options& o, int64_t layer) {
  AttentionShape shape = o.attention(layer);
  shape.qkv_bias = shape.output_bias = o.attention_bias;
  return shape;
}

class OlmoBlock final : public Block {
 public:
  OlmoBlock(const Scope& scope, const Options& o, const AttentionShape& shape, const Tensor& rope)
      : Block(scope),
        rope_(rope),
        attention_(add<Attention>("attention", shape, rope, llama::kInit, llama::kInit)),
        q_norm_(add<WideNorm>("attention.q_norm", shape.heads * shape.head_size, o.norm_eps)),
        k_norm_(add<WideNorm>("attention.k_norm", shape.kv_heads * shape.head_size, o.norm_eps)),
        post_attention_norm_(add<RmsNorm>("post_attention_norm", o.dim, o.norm_eps)),
        feed_forward_(add<GatedMlp>("feed_forward", o.dim, o.mlp(), llama::kInit, llama::kInit)),
        post_ffn_norm_(add<RmsNorm>("post_ffn_norm", o.dim, o.norm_eps)) {}

  void forward(Residual& x, const Batch& batch) override {
    const auto [q, k, v] = attention_.plain_heads(x.value(), batch);
    const Tensor positions = batch.positions();
    x += post_attention_norm_(
        attention_.attend({rope(q_norm_(q), rope_, positions), rope(k_norm_(k), rope_, positions), v}, batch));
    x += post_ffn_norm_(feed_forward_(x.value()));
  }

  std::string branch_outputs() const override { return R"(\.post_\w+_norm\.)"; }

 private:
  Tensor rope_;
  Attention& attention_;
  WideNorm &q_norm_, &k_norm_;
  RmsNorm& post_attention_norm_;
  GatedMlp& feed_forward_;
  RmsNorm& post_ffn_norm_;
};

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
