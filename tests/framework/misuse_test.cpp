// What a plugin or a program may get wrong, or do in an unusual way.
#include "rhea/framework/rhea.h"
#include "support/training.h"

namespace rhea::test {
namespace {

constexpr Init kInit{.deviation = 0.2F};

class OddBlock final : public Block {
 public:
  OddBlock(const Scope& scope, const std::string& oddity)
      : Block(scope),
        oddity_(oddity),
        norm_(add<RmsNorm>("norm", 16, 1e-5)),
        linear_(add<Linear>("first", 16, std::vector<Projection>{{"w", 16, kInit}}, Linear::Split::kNone)) {
    if (oddity == "twin_projections")
      add<Linear>("second", 16, std::vector<Projection>{{"w", 16, kInit}}, Linear::Split::kNone);
    if (oddity == "twin_buffers" || oddity == "buffer_as_weight") add_buffer("b", at::zeros({1}, context().options()));
    if (oddity == "twin_buffers") add_buffer("b", at::zeros({1}, context().options()));
    if (oddity == "buffer_as_weight") add_weight({{"b", {1}, Role::kVector}});
  }

  void forward(Residual& x, const Batch& /*batch*/) override {
    const Tensor normed = norm_(x);
    if (oddity_ == "in_place") normed.mul_(2);
    if (oddity_ == "stop_gradient") x = x.value().detach();
    x += linear_(oddity_ == "stop_gradient"           ? normed.detach()
                 : oddity_.starts_with("layer_twice") ? linear_(normed)
                                                      : normed);
  }

 private:
  std::string oddity_;
  RmsNorm& norm_;
  Linear& linear_;
};

class Odd final : public Model {
 public:
  struct Options {
    std::string oddity;
    void describe(Schema& s) { s.field("oddity", oddity, "What is unusual"); }
  };
  static Schema::Choices<Options> flavors() { return {{"only", {}}}; }

  Odd(const Scope& scope, const Options& o)
      : Model(scope),
        rounds_(o.oddity == "block_twice" ? 2 : 1),
        embedding_(add<Embedding>("tok_embeddings", 67, 16, Init::normal(1))),
        layers_(add<Blocks>("layers")),
        head_(add<Head>("output", 67, 16, kInit)) {
    layers_.append<OddBlock>(o.oddity);
    if (o.oddity == "layer_twice_and_once") layers_.append<OddBlock>("none");
  }

  Tensor forward(const Batch& batch) override {
    Residual x(embedding_(batch.tokens));
    for (int round = 0; round < rounds_; ++round) layers_(x, batch);
    return x.value();
  }
  Head& head() override { return head_; }

 private:
  int rounds_;
  Embedding& embedding_;
  Blocks& layers_;
  Head& head_;
};

RHEA_REGISTER_MODEL("odd", Odd);

Config odd_config(const std::string& device, const std::string& oddity, const Strings& overrides = {}) {
  return config_for("model: {name: odd}", device, overrides + Strings{"model.oddity=" + oddity});
}

TEST(Misuse, TwoTensorsOfOneNameAreRefused) {
  EXPECT_TRUE(throws([] { TestRun(odd_config("cpu", "twin_projections")); }, {"layers.0.w.weight", "twice"}));
  EXPECT_TRUE(throws([] { TestRun(odd_config("cpu", "twin_buffers")); }, {"layers.0.b", "twice"}));
  EXPECT_TRUE(throws([] { TestRun(odd_config("cpu", "buffer_as_weight")); }, {"layers.0.b", "twice"}));
}

ON_EACH_DEVICE(UnusualModels);

TEST_P(UnusualModels, AWeightThatIsUsedTwiceSumsItsGradientInFp32) {
  for (const char* oddity : {"block_twice", "layer_twice"}) {
    for (const std::string mode : {"none", "full"}) {
      const Strings bf16{"training.mixed_precision_param=bfloat16", "debug.deterministic=true",
                         "activation_checkpoint.mode=" + mode};
      TestRun run(odd_config(device_name(), oddity, bf16));
      TestRun wide(odd_config(device_name(), oddity, bf16 + Strings{"training.gradient_dtype=float32"}));
      EXPECT_TRUE(all_close(run.steps(3).gradients(), wide.steps(3).gradients(), 0)) << oddity << " " << mode;
    }
  }
  const Strings muon{"training.mixed_precision_param=bfloat16", "optimizer.name=muon"};
  TestRun mixed(odd_config(device_name(), "layer_twice_and_once", muon));
  TestRun wide(odd_config(device_name(), "layer_twice_and_once", muon + Strings{"training.gradient_dtype=float32"}));
  EXPECT_TRUE(all_close(mixed.steps(1).optimizer_state(), wide.steps(1).optimizer_state(), 0x1p-6));
  TestRun once(odd_config(device_name(), "none", {"training.mixed_precision_param=bfloat16"}));
  EXPECT_EQ(once.steps(3).trainer->model().parameters()[2]->grad.local().scalar_type(), at::kBFloat16);
}

TEST_P(UnusualModels, AnActivationThatIsChangedInPlaceIsNotRestoredAsItWas) {
  const Strings by_op{"activation_checkpoint.mode=selective", "activation_checkpoint.selective_ac_option=op"};
  EXPECT_TRUE(all_close(TestRun(odd_config(device_name(), "in_place", by_op)).steps(3).gradients(),
                        TestRun(odd_config(device_name(), "in_place")).steps(3).gradients(), 1e-6));
}

TEST(Misuse, ABlockThatStopsTheGradientIsNamedWithOrWithoutRecomputation) {
  for (const std::string mode : {"none", "full"}) {
    EXPECT_TRUE(throws<Error>(
        [&] { TestRun(odd_config("cpu", "stop_gradient", {"activation_checkpoint.mode=" + mode})).steps(1); },
        {"the loss does not depend on", "layers.0"}))
        << mode;
  }
}

struct Reporter final : Callback {
  explicit Reporter(std::string name, bool flush = false) : key(std::move(name)), flushes(flush) {}
  void after_step(Trainer& trainer) override {
    trainer.report(key, static_cast<double>(trainer.steps_taken()));
    if (flushes) trainer.flush();
  }
  std::string key;
  bool flushes;
};

TEST(Callbacks, MayReportWhileProfilingIsOn) {
  TestRun run(tiny_config("cpu", {"profiling.enable_profiling=true", "profiling.profile_freq=3"}));
  run.trainer->add(std::make_shared<Reporter>("mine"));
  ASSERT_EQ(run.steps(4).metrics.size(), 4);
  for (const StepMetrics& metrics : run.metrics) EXPECT_EQ(metrics.extra.at(0).second, metrics.step);
}

TEST(Callbacks, MayReportAfterAnotherHasFlushed) {
  TestRun run(tiny_config("cpu", {"metrics.log_freq=10"}));
  run.trainer->add(std::make_shared<Reporter>("early", /*flush=*/true));
  run.trainer->add(std::make_shared<Reporter>("late"));
  const StepMetrics last = run.steps(2).metrics.back();
  EXPECT_EQ(last.extra, (decltype(last.extra){{"early", 2}, {"late", 2}}));
  EXPECT_GT(last.tokens_per_s, 0);
}

struct Shapeless final : Rule {
  void describe(Schema& /*s*/) override {}
};

RHEA_REGISTER_MATRIX_OPTIMIZER("shapeless", Shapeless);

struct Forgetful final : MatrixRule {
  void describe(Schema& /*s*/) override {}
  MatrixPlan plan(const Parameter& /*parameter*/) const override { return {.states = {{"mean"}, {"mean"}}}; }
  Matrices prepare(MatrixBatch& batch) const override { return {batch.gradients(), batch.layout}; }
  Tensor transform(Matrices x, const MatrixBatch& /*batch*/) const override { return x.values; }
};

RHEA_REGISTER_MATRIX_OPTIMIZER("forgetful", Forgetful);

TEST(Misuse, ARuleOfNeitherKindIsNamed) {
  EXPECT_TRUE(throws([] { TestRun(tiny_config("cpu", {"optimizer.name=shapeless"})); }, {"shapeless", "MatrixRule"}));
}

TEST(Misuse, TwoStatesOfOneNameAreRefused) {
  EXPECT_TRUE(
      throws([] { TestRun(tiny_config("cpu", {"optimizer.name=forgetful"})); }, {"forgetful", "mean", "twice"}));
}

}  // namespace
}  // namespace rhea::test
