// Llama 3 (Grattafiori et al. 2024, arXiv:2407.21783). With qkv_bias it is Qwen2, and with qk_norm Qwen3.
// Parameter names and initial deviations are torchtitan's.
#include "rhea/framework/nn/model.h"

#include "rhea/framework/nn/gated_mlp.h"
#include "rhea/framework/nn/norm.h"
#include "rhea/models/llama/options.h"

namespace rhea::llama {
namespace {

constexpr double kDeviation = 0.02;

class TransformerBlock final : public Block {
 public:
  TransformerBlock(const Scope& scope, const Options& o, const Tensor& rope, Init deep_init)
      : Block(scope),
        attention_norm_(add<RmsNorm>("attention_norm", o.dim, o.norm_eps)),
        attention_(add<Attention>("attention", o.attention(), rope, Init::normal(kDeviation), deep_init)),
        ffn_norm_(add<RmsNorm>("ffn_norm", o.dim, o.norm_eps)),
        feed_forward_(add<GatedMlp>("feed_forward", o.dim, o.hidden_dim(), Init::normal(kDeviation), deep_init)) {}

  void forward(Residual& x, const Batch& batch) override {
    x += attention_(attention_norm_(x), batch);
    x += feed_forward_(ffn_norm_(x));
  }

 private:
  RmsNorm& attention_norm_;
  Attention& attention_;
  RmsNorm& ffn_norm_;
  GatedMlp& feed_forward_;
};

class Llama final : public Model {
 public:
  using Options = llama::Options;
  static Schema::Choices<Options> flavors() { return llama::flavors(); }

  Llama(const Scope& scope, const Options& o)
      : Model(scope),
        embedding_(
            add<Embedding>("tok_embeddings", o.vocab_size, o.dim, Init::normal(o.tie_embeddings ? kDeviation : 1))),
        layers_(add<Blocks>("layers")),
        norm_(add<RmsNorm>("norm", o.dim, o.norm_eps)),
        head_(o.tie_embeddings ? add<Head>("output", embedding_)
                               : add<Head>("output", o.vocab_size, o.dim, Init::normal(1 / std::sqrt(o.dim)))) {
    const Tensor rope = rope_table(context(), o.attention().head_size, o.rope);
    for (int64_t depth = 1; depth <= o.n_layers; ++depth) {
      layers_.append<TransformerBlock>(o, rope, Init::normal(kDeviation / std::sqrt(2 * depth)));
    }
  }

  Tensor forward(const Batch& batch) override {
    Residual x(embedding_(batch.tokens));
    layers_(x, batch);
    return norm_(x);
  }

  Head& head() override { return head_; }

 private:
  Embedding& embedding_;
  Blocks& layers_;
  RmsNorm& norm_;
  Head& head_;
};

RHEA_REGISTER_MODEL("llama3", Llama);

}  // namespace
}  // namespace rhea::llama
