// The model "open" has every kind of loss and metric. losses_test.cpp has the same mathematics in plain ATen.
#include "rhea/framework/rhea.h"

namespace rhea::test {
namespace {

using Reduction = ModelMetric::Reduction;
constexpr int64_t kVocab = 67, kWidth = 16;
constexpr Init kSpread = {.deviation = 0.3F};

struct OpenOptions {
  bool attends = false, own_loss = true;
  std::string fault = "none";

  void describe(Schema& s) {
    s.field("attends", attends, "Blocks have attention too");
    s.field("own_loss", own_loss, "Smooth the labels, and divide the logits by a learned temperature");
    s.choice("fault", fault,
             {"none", "head_in_block", "taken_name", "two_reductions", "shape", "constant", "late", "outer_graph",
              "loss_shape", "label"},
             "A misuse");
  }
};

class OpenBlock final : public Block {
 public:
  OpenBlock(const Scope& scope, const OpenOptions& o, Head& head)
      : Block(scope),
        fault_(o.fault),
        head_(head),
        norm_(add<RmsNorm>("norm", kWidth, 1e-5, NormGain::kOnePlusWeight)),
        attention_(o.attends ? &add<Attention>("attention", AttentionShape{kWidth, 2, 2, 8},
                                               rope_table(context(), 8, {}), kSpread, kSpread)
                             : nullptr),
        mlp_(add<UngatedMlp>("mlp", kWidth, GatedMlp::Form{.hidden = 20, .activation = Nonlinearity::kGelu}, kSpread,
                             kSpread)),
        activity_(add_loss("activity", 0.3)),
        mean_(add_metric(path() + "/mean", Reduction::kMean)),
        positive_(add_metric(fault_ == "taken_name" ? "loss" : "positive", Reduction::kSum)),
        largest_(add_metric(fault_ == "two_reductions" ? "positive" : "largest", Reduction::kMax)) {}

  void forward(Residual& x, const Batch& batch) override {
    const Tensor normed = norm_(x);
    if (attention_ != nullptr) x += (*attention_)(normed, batch);
    const Tensor branch = mlp_(normed);
    x += branch;
    const Tensor squares = branch * branch;
    activity_.add(fault_ == "shape"      ? squares
                  : fault_ == "constant" ? squares.detach().mean(1)
                                         : squares.mean(1),
                  batch);
    mean_.report(squares);
    positive_.report(squares > 0);
    largest_.report(-1 - squares.mean(1));
    if (fault_ == "head_in_block") head_.add_to(activity_, normed, batch.labels, batch);
    if (fault_ == "late") add_metric("late", Reduction::kSum);
  }

 private:
  std::string fault_;
  Head& head_;
  RmsNorm& norm_;
  Attention* attention_;
  UngatedMlp& mlp_;
  NamedLoss activity_;
  const ModelMetric &mean_, &positive_, &largest_;
};

class Open final : public SequentialModel {
 public:
  using Options = OpenOptions;
  static Schema::Choices<Options> flavors() { return {{"tiny", {}}}; }

  Open(const Scope& scope, const Options& o)
      : SequentialModel(scope),
        fault_(o.fault),
        embedding_(add<Embedding>("tokens", kVocab, kWidth, Init::uniform(-1, 1))),
        layers_(add<Blocks>("layers")),
        sharpness_(add_weight({{"sharpness", {1}, Role::kVector, Init::constant(1.5F)}})),
        head_(add<Head>(
            "output", kVocab, kWidth, Init::truncated_normal(0.5, 2),
            Head::Form{
                {4}, /*bias=*/true, o.own_loss ? TokenLoss(std::bind_front(&Open::smoothed, this)) : TokenLoss()})),
        start_(add_loss("start", 0.2)),
        ahead_(add_loss("ahead", 0.5)),
        entropy_(add_loss("entropy", -0.1)),
        decay_(add_loss("decay", 0.01)) {
    for (int layer = 0; layer < 4; ++layer) layers_.append<OpenBlock>(o, head_);
  }

  Parts parts() override { return {{&embedding_}, layers_, {}}; }

  Residual before_blocks(const Batch& batch) override {
    const Tensor x = embedding_(batch.tokens);
    start_.add(x.select(1, 0), batch);
    return Residual(x);
  }

  Tensor after_blocks(Residual& x, const Batch& batch) override {
    const Tensor hidden = x.value();
    head_.add_to(ahead_, hidden.tanh(), batch.shifted(batch.labels, 2, fault_ == "label" ? kVocab : -1), batch);
    head_.add_to(entropy_, hidden, batch.labels, batch, [&](const LogitChunk& chunk) {
      Tensor log_p = chunk.logits - chunk.log_sum_exp().unsqueeze(1);
      if (fault_ == "loss_shape") return log_p;
      if (fault_ == "outer_graph") return chunk.sum(log_p) * hidden.sum();
      return -chunk.sum(log_p.exp() * log_p) * (chunk.rows_of(batch.tokens) < 40);
    });
    const Tensor table = head_.weight().tensor();
    decay_.add(sum_over_ranks((table * table).sum(), tp()), batch);
    return hidden;
  }

  Head& head() override { return head_; }

 private:
  Tensor smoothed(LogitChunk chunk) {
    chunk.logits = chunk.logits * sharpness_.tensor();
    return chunk.log_sum_exp() - 0.9 * chunk.at_labels(chunk.logits) - 0.1 * chunk.sum(chunk.logits) / kVocab;
  }

  std::string fault_;
  Embedding& embedding_;
  Blocks& layers_;
  Weight& sharpness_;
  Head& head_;
  NamedLoss start_, ahead_, entropy_, decay_;
};

RHEA_REGISTER_MODEL("open", Open);

}  // namespace
}  // namespace rhea::test
