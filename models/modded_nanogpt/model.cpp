// The model of modded-nanogpt's optimizer benchmark (Jordan et al., github.com/KellerJordan/modded-nanogpt, track 3).
// Every product has a bias, the MLP is a squared ReLU, and the matrices that write to the stream start at zero.
#include "rhea/framework/nn/model.h"
#include "rhea/framework/nn/mlp.h"

#include <ATen/ATen.h>

#include "rhea/framework/nn/attention.h"
#include "rhea/framework/nn/rope.h"
#include "rhea/kernels/rms_norm/rms_norm.h"

namespace rhea::modded_nanogpt {
namespace {

constexpr double kEps = 0x1p-23, kScoreScale = 0.12, kLogitCap = 15, kLongestWave = 1024;
constexpr Init kZero;

struct Options {
  int64_t dim, n_layers, n_heads, vocab_size;

  void describe(Schema& s) {
    s.field("dim", dim, "Width of the residual stream").between(1, kernels::kMaxNormWidth);
    s.field("n_layers", n_layers, "Transformer blocks").between(1, 4096);
    s.field("n_heads", n_heads, "Attention heads").between(1, 4096);
    s.require(dim % (4 * n_heads) == 0 && head_size() <= kernels::kMaxHeadSize, "n_heads", "must cut dim ", dim,
              " into heads of a multiple of 4 channels, and at most ", kernels::kMaxHeadSize);
    s.field("vocab_size", vocab_size, "Token ids").between(2, 1 << 24);
  }

  int64_t head_size() const { return dim / n_heads; }
  Init init() const { return Init::normal(std::sqrt(0.33 / static_cast<double>(dim))); }
};

class GptBlock final : public Block {
 public:
  GptBlock(const Scope& scope, const Options& o, const Tensor& rope)
      : Block(scope),
        attention_norm_(add<RmsNorm>("attention_norm", o.dim, kEps)),
        attention_(add<Attention>("attention",
                                  AttentionShape{.dim = o.dim,
                                                 .heads = o.n_heads,
                                                 .kv_heads = o.n_heads,
                                                 .head_size = o.head_size(),
                                                 .qkv_bias = true,
                                                 .qk_norm = true,
                                                 .norm_eps = kEps,
                                                 .output_bias = true,
                                                 .scale = kScoreScale,
                                                 .qk_gain = NormGain::kNone},
                                  rope, o.init(), kZero)),
        ffn_norm_(add<RmsNorm>("ffn_norm", o.dim, kEps)),
        feed_forward_(add<UngatedMlp>("feed_forward", o.dim,
                                      GatedMlp::Form{4 * o.dim, /*bias=*/true, Nonlinearity::kReluSquared}, o.init(),
                                      kZero)) {
    ends_with(feed_forward_.down());
  }

  void forward(Residual& x, const Batch& batch) override {
    x += attention_(attention_norm_.for_linear(x), batch);
    x += feed_forward_(ffn_norm_.for_linear(x));
  }

  std::string branch_outputs() const override { return R"(\.(wo|w2)\.)"; }

 private:
  RmsNorm& attention_norm_;
  Attention& attention_;
  RmsNorm& ffn_norm_;
  UngatedMlp& feed_forward_;
};

class Gpt final : public SequentialModel {
 public:
  using Options = modded_nanogpt::Options;

  static Schema::Choices<Options> flavors() {
    return {{"debugmodel", {256, 4, 4, 2048}}, {"124m", {768, 12, 6, 50'304}}};
  }

  Gpt(const Scope& scope, const Options& o)
      : SequentialModel(scope),
        embedding_(add<Embedding>("tok_embeddings", o.vocab_size, o.dim, Init::normal(1))),
        embedding_norm_(add<RmsNorm>("embedding_norm", o.dim, kEps)),
        layers_(add<Blocks>("layers")),
        norm_(add<RmsNorm>("norm", o.dim, kEps)),
        head_(add<Head>("output", o.vocab_size, o.dim, kZero,
                        Head::Form{{kLogitCap, LogitCap::Curve::kAlgebraic}, /*bias=*/true})) {
    // Half of the pairs turn, by minus the usual angle, and the others stand still.
    const Tensor turning = -at::pow(kLongestWave, at::linspace(0, -1, o.head_size() / 4, at::kDouble));
    const Tensor rope = rope_table(context(), at::cat({turning, at::zeros_like(turning)}));
    for (int64_t layer = 0; layer < o.n_layers; ++layer) layers_.append<GptBlock>(o, rope);
  }

  Parts parts() override { return {{&embedding_, &embedding_norm_}, layers_, {&norm_}}; }
  Residual before_blocks(const Batch& batch) override { return Residual(embedding_norm_(embedding_(batch.tokens))); }
  Tensor after_blocks(Residual& x, const Batch& /*batch*/) override { return norm_(x); }
  Head& head() override { return head_; }

 private:
  Embedding& embedding_;
  RmsNorm& embedding_norm_;
  Blocks& layers_;
  RmsNorm& norm_;
  Head& head_;
};

RHEA_REGISTER_MODEL("modded_nanogpt", Gpt);

}  // namespace
}  // namespace rhea::modded_nanogpt
