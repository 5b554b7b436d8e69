// The model "composed" has attention with every option, as the Attention layer or put together as a plugin would.
#include "rhea/framework/rhea.h"

namespace rhea::test {
namespace {

constexpr int64_t kDim = 24, kHeads = 4, kKvHeads = 2, kHeadSize = 12, kRotated = 8;
constexpr Init kWide{.deviation = 0.2F};

struct ComposedOptions {
  bool stock = false, whole_sequences = false, ignores_batch = false;

  void describe(Schema& s) {
    s.field("stock", stock, "Use the Attention layer");
    s.field("whole_sequences", whole_sequences, "Ask for Batch::length()");
    s.field("ignores_batch", ignores_batch, "Attend within this rank's tokens");
  }
};

class OwnAttention final : public Module {
 public:
  OwnAttention(const Scope& scope, const ComposedOptions& options)
      : Module(scope),
        options_(options),
        table_(rope_table(context(), kRotated, {})),
        q_(add<Linear>("wq", kDim, kHeads * kHeadSize, kWide, Linear::Split::kColumns)),
        k_(add<Linear>("wk", kDim, kKvHeads * kHeadSize, kWide, Linear::Split::kColumns)),
        v_(add<Linear>("wv", kDim, kKvHeads * kHeadSize, kWide, Linear::Split::kColumns)),
        out_(add<Linear>("wo", kHeads * kHeadSize, kDim, kWide, Linear::Split::kRows)),
        sinks_(add_weight({{"sinks", {kHeads}, Role::kVector, Init::constant(0), 0}})) {}

  Tensor operator()(const Tensor& x, const Batch& batch) {
    const int64_t length = options_.whole_sequences ? batch.length() : batch.local_length();
    const auto heads = [&](Linear& projection) { return projection(x).view({batch.size(), length, -1, kHeadSize}); };
    const Tensor q = rope(heads(q_), table_, batch.positions(), RopePairs::kNeighbours);
    const Tensor k = rope(heads(k_), table_, batch.positions(), RopePairs::kNeighbours);
    AttentionSpec spec = options_.ignores_batch ? AttentionSpec() : AttentionSpec::of(batch);
    spec.window = 5;
    spec.scale = 0.4;
    spec.softcap = 3;
    spec.sinks = sinks_.tensor();
    return out_(attention(q, k, heads(v_), spec).out.flatten(2).flatten(0, 1));
  }

 private:
  ComposedOptions options_;
  Tensor table_;
  Linear &q_, &k_, &v_, &out_;
  Weight& sinks_;
};

class ComposedBlock final : public Block {
 public:
  ComposedBlock(const Scope& scope, const ComposedOptions& o) : Block(scope), norm_(add<RmsNorm>("norm", kDim, 1e-5)) {
    const AttentionShape shape{.dim = kDim,
                               .heads = kHeads,
                               .kv_heads = kKvHeads,
                               .head_size = kHeadSize,
                               .window = 5,
                               .scale = 0.4,
                               .softcap = 3,
                               .sinks = true,
                               .pairs = RopePairs::kNeighbours};
    if (o.stock) stock_ = &add<Attention>("attention", shape, rope_table(context(), kRotated, {}), kWide, kWide);
    if (!o.stock) own_ = &add<OwnAttention>("attention", o);
  }

  void forward(Residual& x, const Batch& batch) override {
    x += stock_ != nullptr ? (*stock_)(norm_(x), batch) : (*own_)(norm_(x), batch);
  }

 private:
  RmsNorm& norm_;
  Attention* stock_ = nullptr;
  OwnAttention* own_ = nullptr;
};

class Composed final : public Model {
 public:
  using Options = ComposedOptions;
  static Schema::Choices<Options> flavors() { return {{"tiny", {}}}; }

  Composed(const Scope& scope, const Options& o)
      : Model(scope),
        embedding_(add<Embedding>("tokens", 67, kDim, kWide)),
        places_(add<Embedding>("places", context().max_length, kDim, kWide)),
        layers_(add<Blocks>("layers")),
        head_(add<Head>("output", 67, kDim, kWide)) {
    for (int layer = 0; layer < 2; ++layer) layers_.append<ComposedBlock>(o);
  }

  Tensor forward(const Batch& batch) override {
    const Tensor tokens = embedding_(batch.tokens);
    Residual x(tokens + places_.look_up(batch.positions()));
    layers_(x, batch);
    return x.value();
  }
  Head& head() override { return head_; }

 private:
  Embedding &embedding_, &places_;
  Blocks& layers_;
  Head& head_;
};

RHEA_REGISTER_MODEL("composed", Composed);

}  // namespace
}  // namespace rhea::test
