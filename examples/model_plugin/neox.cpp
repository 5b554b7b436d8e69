// A model in the style of GPT-NeoX (Black et al. 2022, arXiv:2204.06745): LayerNorm, biases, and attention beside the
// MLP. Its GELU is soft-capped.
#include <torch/nn/modules/normalization.h>

#include "rhea/framework/rhea.h"

namespace {

using namespace rhea;
using LayerNorm = TorchModule<torch::nn::LayerNorm>;

constexpr Init kInit{.deviation = 0.02F};

struct NeoxOptions {
  int64_t dim, n_layers, n_heads, vocab_size;
  double cap = 30;

  void describe(Schema& s) {
    s.field("dim", dim, "Width of the residual stream").at_least(2);
    s.field("n_layers", n_layers, "Blocks").at_least(1);
    s.field("n_heads", n_heads, "Attention heads").between(1, 4096);
    s.require(dim % (2 * n_heads) == 0, "n_heads", "must give heads of an even size, but dim is ", dim);
    s.field("vocab_size", vocab_size, "Token ids").at_least(2);
    s.field("cap", cap, "No hidden unit of the MLP exceeds this").above(0);
  }
};

// One kernel forward and one backward.
const auto capped_gelu =
    compile([](const Tensor& x, double cap) { return cap * (at::gelu(x) / cap).tanh(); }, "capped_gelu");

/// Activations are [tokens, dim]. The splits are all that tensor parallelism needs to know.
class NeoxBlock final : public Block {
 public:
  NeoxBlock(const Scope& scope, const NeoxOptions& o, const Tensor& rope)
      : Block(scope),
        cap_(o.cap),
        norm_(add<LayerNorm>("norm", torch::nn::LayerNormOptions({o.dim}))),
        attention_(add<Attention>("attention", AttentionShape{o.dim, o.n_heads, o.n_heads, o.dim / o.n_heads}, rope,
                                  kInit, kInit)),
        up_(add<Linear>("up", o.dim, 4 * o.dim, kInit, Linear::Split::kColumns, /*bias=*/true)),
        down_(add<Linear>("down", 4 * o.dim, o.dim, kInit, Linear::Split::kRows, /*bias=*/true)) {}

  void forward(Residual& x, const Batch& batch) override {
    const Tensor normed = norm_(x.value());
    x += attention_(normed, batch);
    x += down_(capped_gelu(up_(normed), cap_));
  }

 private:
  double cap_;
  LayerNorm& norm_;
  Attention& attention_;
  Linear &up_, &down_;
};

class Neox final : public SequentialModel {
 public:
  using Options = NeoxOptions;

  static Schema::Choices<Options> flavors() {
    return {{"debugmodel", {256, 4, 4, 2048}}, {"160m", {768, 12, 12, 50'304}}};
  }

  Neox(const Scope& scope, const Options& o)
      : SequentialModel(scope),
        embedding_(add<Embedding>("tok_embeddings", o.vocab_size, o.dim, kInit)),
        layers_(add<Blocks>("layers")),
        norm_(add<LayerNorm>("norm", torch::nn::LayerNormOptions({o.dim}))),
        head_(add<Head>("output", o.vocab_size, o.dim, kInit)) {
    const Tensor rope = rope_table(context(), o.dim / o.n_heads, {.theta = 10'000});
    for (int64_t layer = 0; layer < o.n_layers; ++layer) layers_.append<NeoxBlock>(o, rope);
  }

  Parts parts() override { return {{&embedding_}, layers_, {&norm_}}; }
  Residual before_blocks(const Batch& batch) override { return Residual(embedding_(batch.tokens)); }
  Tensor after_blocks(Residual& x, const Batch& /*batch*/) override { return norm_(x.value()); }
  Head& head() override { return head_; }

 private:
  Embedding& embedding_;
  Blocks& layers_;
  LayerNorm& norm_;
  Head& head_;
};

RHEA_REGISTER_MODEL("neox", Neox);

}  // namespace
