// Rules and a model with the mistakes that `rhea check` is there to find.
#include "rhea/framework/rhea.h"

namespace {

using namespace rhea;

class Faulty final : public MatrixRule {
 public:
  void describe(Schema& s) override {
    s.choice("fault", fault_, {"none", "shard_norm", "host_counter", "hidden_state", "host_read"},
             "What it does wrong");
  }

  MatrixPlan plan(const Parameter& /*parameter*/) const override { return {}; }

  Matrices prepare(MatrixBatch& batch) const override {
    Tensor x = batch.gradients();
    if (fault_ == "shard_norm") x = x / (x.norm() + 1e-12);
    if (fault_ == "host_counter") x = x * (1 + 0.01 * calls_++);
    if (fault_ == "host_read") x = x / (1 + x.norm().item<float>());
    if (fault_ == "hidden_state") {
      if (!count_.defined()) count_ = x.new_zeros({});
      x = x * count_.add_(0.01);
    }
    return {x, batch.layout};
  }

  Tensor transform(Matrices x, const MatrixBatch& /*batch*/) const override { return x.values; }

 private:
  std::string fault_ = "none";
  mutable int calls_ = 0;
  mutable Tensor count_;
};

RHEA_REGISTER_MATRIX_OPTIMIZER("faulty", Faulty);

/// The first block that runs leaves its output in the model, and later ones add that to theirs.
class SmugglingBlock final : public Block {
 public:
  SmugglingBlock(const Scope& scope, Tensor& first)
      : Block(scope), first_(first), linear_(add<Linear>("linear", 8, 8, Init::normal(0.3))) {}

  void forward(Residual& x, const Batch& /*batch*/) override {
    const Tensor y = linear_(x.value());
    x += first_.defined() ? y + first_ : y;
    if (path() == "layers.0") first_ = y;
  }

 private:
  Tensor& first_;
  Linear& linear_;
};

class Smuggler final : public SequentialModel {
 public:
  struct Options {
    void describe(Schema& /*s*/) {}
  };
  static Schema::Choices<Options> flavors() { return {{"only", {}}}; }

  Smuggler(const Scope& scope, const Options& /*options*/)
      : SequentialModel(scope),
        embedding_(add<Embedding>("tok_embeddings", 16, 8, Init::normal(1))),
        layers_(add<Blocks>("layers")),
        head_(add<Head>("output", 16, 8, Init::normal(0.3))),
        norm_(add_metric("norm", ModelMetric::Reduction::kMean)) {
    for (int i = 0; i < 2; ++i) layers_.append<SmugglingBlock>(first_);
  }

  Parts parts() override { return {{&embedding_}, layers_, {}}; }
  Residual before_blocks(const Batch& batch) override {
    first_.reset();
    return Residual(embedding_(batch.tokens));
  }
  Tensor after_blocks(Residual& x, const Batch& /*batch*/) override {
    norm_.report(x.value().norm());  // Of this rank's tokens only, so it depends on the mesh.
    return x.value();
  }
  Head& head() override { return head_; }

 private:
  Tensor first_;
  Embedding& embedding_;
  Blocks& layers_;
  Head& head_;
  const ModelMetric& norm_;
};

RHEA_REGISTER_MODEL("smuggler", Smuggler);

/// A recurrent layer whose state runs on from one document into the next.
class RunningSum final : public TokenMixer {
 public:
  using TokenMixer::TokenMixer;

 private:
  Abilities abilities() const override { return {.follows_documents = true}; }

  Tensor mix(const Activation& x, const Batch& batch) override {
    const Tensor all = gather_tokens(x.values(), tp());
    return all.view({batch.size(), -1, 8}).cumsum(1).view_as(all).chunk(tp().size())[tp().rank()];
  }
};

class Leaky final : public Model {
 public:
  using Options = Smuggler::Options;
  static Schema::Choices<Options> flavors() { return Smuggler::flavors(); }

  Leaky(const Scope& scope, const Options& /*options*/) : Model(scope) {}

  Tensor forward(const Batch& batch) override { return mixer_(embedding_(batch.tokens), batch); }
  Head& head() override { return head_; }

 private:
  Embedding& embedding_ = add<Embedding>("tok_embeddings", 16, 8, Init::normal(1));
  TokenMixer& mixer_ = add<RunningSum>("mixer");
  Head& head_ = add<Head>("output", 16, 8, Init::normal(0.3));
};

RHEA_REGISTER_MODEL("leaky", Leaky);

}  // namespace
