// The model of karpathy/nanochat as of July 2026, from rhea's public headers alone. No norm has a gain.
#include "rhea/framework/rhea.h"

namespace {

using namespace rhea;

constexpr double kEps = 0x1p-23, kTheta = 1e5, kQkGain = 1.2, kLogitCap = 15;
constexpr int64_t kSmearInputs = 24, kGateInputs = 12;
constexpr Init kZero;

struct NanochatOptions {
  int64_t depth, head_size = 128, vocab_size = 32'768, window = 513;

  void describe(Schema& s) {
    s.field("depth", depth, "Blocks. The width is 64 times this, rounded up to whole heads.").between(1, 256);
    s.field("head_size", head_size, "Size of a head").between(2, 256);
    s.require(head_size % 2 == 0, "head_size", "must be even");
    s.field("vocab_size", vocab_size, "Token ids").at_least(2);
    s.field("window", window, "Tokens that three layers in four attend to").at_least(1);
  }

  int64_t dim() const { return round_up(64 * depth, head_size); }
  Init uniform(double factor = 1) const {
    return Init::uniform(-factor * std::sqrt(3.0 / static_cast<double>(dim())),
                         factor * std::sqrt(3.0 / static_cast<double>(dim())));
  }

  /// From `first` in the first layer to `last` in the last.
  Init ramp(double first, double last, int64_t layer) const {
    return Init::constant(static_cast<float>(
        std::lerp(first, last, static_cast<double>(layer) / std::max(static_cast<double>(depth - 1), 1.0))));
  }

  AttentionShape attention(int64_t layer) const {
    AttentionShape shape{dim(), dim() / head_size, dim() / head_size, head_size};
    shape.qk_norm = true;  // Without a gain it commutes with the rotation, so it may come first.
    shape.qk_gain = NormGain::kNone;
    shape.norm_eps = kEps;
    shape.scale = kQkGain * kQkGain / std::sqrt(head_size);
    if (layer % 4 != 3 && layer != depth - 1) shape.window = window;
    return shape;
  }
};

// Each is one kernel forward and one backward. A Residual's terms are added on the way.
const auto mix = compile([](const Tensors& x, const Tensor& a, const Tensor& other,
                            const Tensor& b) { return a * (x.size() > 1 ? x[0] + x[1] : x[0]) + b * other; },
                         "mix");
const auto add_gated = compile([](const Tensor& x, const Tensor& gate, const Tensor& other,
                                  double most) { return x + most * gate.sigmoid() * other; },
                               "add_gated");

/// A table of values for each token, which a gate lets into each head.
class ValueEmbedding final : public Module {
 public:
  ValueEmbedding(const Scope& scope, const NanochatOptions& o)
      : Module(scope),
        table_(add<Embedding>("table", o.vocab_size, o.dim(), o.uniform(), Embedding::Split::kColumns)),
        gate_(
            add<Linear>("gate", kGateInputs, o.dim() / o.head_size, Init::uniform(0, 0.02), Linear::Split::kColumns)) {}

  Tensor operator()(const Tensor& v, const Tensor& normed, const Batch& batch) {
    const Tensor gate = gate_(normed.narrow(1, 0, kGateInputs).contiguous());
    return add_gated(v, gate.view({v.size(0), v.size(1), -1, 1}), table_(batch.tokens).view_as(v), 3);
  }

 private:
  Embedding& table_;
  Linear& gate_;
};

class NanochatBlock final : public Block {
 public:
  NanochatBlock(const Scope& scope, const NanochatOptions& o, int64_t layer, const Tensor& rope)
      : Block(scope),
        is_middle_(layer == o.depth / 2),
        keep_(add_weight({{"resid_lambda", {1}, Role::kVector, o.ramp(1.15, 1.05, layer)}})),
        from_start_(add_weight({{"x0_lambda", {1}, Role::kVector, o.ramp(0.2, 0.05, layer)}})),
        attention_norm_(add<RmsNorm>("attention_norm", o.dim(), kEps, NormGain::kNone)),
        mlp_norm_(add<RmsNorm>("mlp_norm", o.dim(), kEps, NormGain::kNone)),
        attention_(add<Attention>("attention", o.attention(layer), rope, o.uniform(), kZero)),
        values_(layer % 2 == (o.depth - 1) % 2 ? &add<ValueEmbedding>("values", o) : nullptr),
        mlp_(add<UngatedMlp>("mlp", o.dim(),
                             GatedMlp::Form{.hidden = 4 * o.dim(), .activation = Nonlinearity::kReluSquared},
                             o.uniform(0.4), kZero)) {
    if (!is_middle_) ends_with(mlp_.down());
  }

  void forward(Residual& x, const Batch& batch) override {
    x = mix(x.terms(), keep_.tensor(), x.side("x0"), from_start_.tensor());
    const Tensor normed = attention_norm_(x);
    Attention::Heads heads = attention_.rotated_heads(normed, batch);
    if (values_ != nullptr) heads.v = (*values_)(heads.v, normed, batch);
    x += attention_.attend(heads, batch);
    x += mlp_(mlp_norm_(x));
    if (is_middle_) x.set_side("middle", x.value());
  }

 private:
  bool is_middle_;
  Weight &keep_, &from_start_;
  RmsNorm &attention_norm_, &mlp_norm_;
  Attention& attention_;
  ValueEmbedding* values_;
  UngatedMlp& mlp_;
};

class Nanochat final : public SequentialModel {
 public:
  using Options = NanochatOptions;

  static Schema::Choices<Options> flavors() {
    return {{"debugmodel", {4, 64, 2048, 33}}, {"d12", {12}}, {"d20", {20}}, {"d26", {26}}};
  }

  Nanochat(const Scope& scope, const Options& o)
      : SequentialModel(scope),
        embedding_(add<Embedding>("wte", o.vocab_size, o.dim(), Init::normal(0.8))),
        norm_(add<RmsNorm>("norm", o.dim(), kEps, NormGain::kNone)),
        smear_gate_(add<Linear>("smear_gate", kSmearInputs, 1, Init::uniform(0, 0.02))),
        smear_(add_weight({{"smear_lambda", {1}, Role::kVector, kZero}})),
        backout_(add_weight({{"backout_lambda", {1}, Role::kVector, Init::constant(0.2F)}})),
        layers_(add<Blocks>("layers")),
        head_(add<Head>("lm_head", o.vocab_size, o.dim(), Init::normal(0.001), Head::Form{.cap = {kLogitCap}})) {
    // It turns by minus the usual angle.
    const Tensor rope =
        rope_table(context(), -at::pow(kTheta, at::arange(0, o.head_size, 2, at::kDouble) / -o.head_size));
    for (int64_t layer = 0; layer < o.depth; ++layer) layers_.append<NanochatBlock>(o, layer, rope);
  }

  Parts parts() override { return {{&embedding_, &smear_gate_}, layers_, {}}; }

  // The smear adds some of the token before. Looking that token up again works however the ranks share a sequence.
  Residual before_blocks(const Batch& batch) override {
    const Tensor own = norm_(embedding_(batch.tokens));
    const Tensor before = norm_(embedding_(batch.shifted(batch.tokens, -1)));
    const Tensor gate = smear_gate_(own.narrow(1, 0, kSmearInputs).contiguous());
    const Tensor start = at::addcmul(own, smear_.tensor() * gate.sigmoid(), before);
    return {{start}, {{"x0", start}}};
  }

  Tensor after_blocks(Residual& x, const Batch& /*batch*/) override {
    return norm_(x.value() - backout_.tensor() * x.side("middle"));
  }

  Head& head() override { return head_; }

 private:
  Embedding& embedding_;
  RmsNorm& norm_;
  Linear& smear_gate_;
  Weight &smear_, &backout_;
  Blocks& layers_;
  Head& head_;
};

RHEA_REGISTER_MODEL("nanochat", Nanochat);

}  // namespace
