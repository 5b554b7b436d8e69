// The model that docs/plugins.md builds step by step.
#include "rhea/framework/rhea.h"

namespace {

using namespace rhea;

constexpr int64_t kHeadSize = 32;
constexpr double kEps = 1e-5;
constexpr Init kInit{.deviation = 0.02F};

struct TutorialOptions {
  int64_t dim, n_layers, vocab_size;
  double activity_coeff = 0.01;

  void describe(Schema& s) {
    s.field("dim", dim, "Width of the residual stream, a multiple of 64").at_least(64);
    s.require(dim % 64 == 0, "dim", "must be a multiple of 64, but is ", dim);
    s.field("n_layers", n_layers, "Blocks").at_least(1);
    s.field("vocab_size", vocab_size, "Token ids").at_least(2);
    s.field("activity_coeff", activity_coeff, "Weight of the mean square of the MLPs' outputs").at_least(0);
  }
};

class TutorialBlock final : public Block {
 public:
  TutorialBlock(const Scope& scope, const TutorialOptions& o, const Tensor& rope)
      : Block(scope),
        attention_norm_(add<RmsNorm>("attention_norm", o.dim, kEps)),
        attention_(add<Attention>("attention", AttentionShape{o.dim, o.dim / kHeadSize, o.dim / kHeadSize, kHeadSize},
                                  rope, kInit, kInit)),
        mlp_norm_(add<RmsNorm>("mlp_norm", o.dim, kEps)),
        mlp_(add<UngatedMlp>("mlp", o.dim, GatedMlp::Form{.hidden = 4 * o.dim, .activation = Nonlinearity::kGelu},
                             kInit, kInit)),
        gate_(add_weight({{"gate", {o.dim}, Role::kVector, Init::constant(0)}})),
        activity_(add_loss("activity", o.activity_coeff)),
        largest_(add_metric("largest_branch/" + path(), ModelMetric::Reduction::kMax)) {}

  void forward(Residual& x, const Batch& batch) override {
    x += gate_.tensor() * x.side("embedding");
    x += attention_(attention_norm_(x), batch);
    const Tensor branch = mlp_(mlp_norm_(x));
    x += branch;
    activity_.add(branch.to(at::kFloat).square().mean(1), batch);
    largest_.report(branch);
  }

 private:
  RmsNorm& attention_norm_;
  Attention& attention_;
  RmsNorm& mlp_norm_;
  UngatedMlp& mlp_;
  Weight& gate_;
  NamedLoss activity_;
  const ModelMetric& largest_;
};

class Tutorial final : public SequentialModel {
 public:
  using Options = TutorialOptions;
  static Schema::Choices<Options> flavors() { return {{"debugmodel", {256, 4, 2048}}}; }

  Tutorial(const Scope& scope, const Options& o)
      : SequentialModel(scope),
        embedding_(add<Embedding>("tok_embeddings", o.vocab_size, o.dim, kInit)),
        layers_(add<Blocks>("layers")),
        norm_(add<RmsNorm>("norm", o.dim, kEps)),
        head_(add<Head>("output", o.vocab_size, o.dim, kInit)) {
    const Tensor rope = rope_table(context(), kHeadSize, {.theta = 10'000});
    for (int64_t layer = 0; layer < o.n_layers; ++layer) layers_.append<TutorialBlock>(o, rope);
  }

  Residual before_blocks(const Batch& batch) override {
    Residual x(embedding_(batch.tokens));
    x.set_side("embedding", x.value());
    return x;
  }

  Parts parts() override { return {{&embedding_}, layers_, {&norm_}}; }
  Tensor after_blocks(Residual& x, const Batch& /*batch*/) override { return norm_(x); }
  Head& head() override { return head_; }

 private:
  Embedding& embedding_;
  Blocks& layers_;
  RmsNorm& norm_;
  Head& head_;
};

RHEA_REGISTER_MODEL("tutorial", Tutorial);

}  // namespace
