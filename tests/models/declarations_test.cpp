// What a model can ask of the core: random numbers, weights in fp32, first values, and a block's last layer.
#include "rhea/framework/plan/plan.h"
#include "rhea/framework/rhea.h"
#include "rhea/kernels/random/random.h"
#include "support/kernel_check.h"
#include "support/parity.h"
#include "support/process.h"

namespace rhea::test {
namespace {

constexpr int64_t kNoisyDim = 32;
constexpr Init kNoisyInit{.deviation = 0.2F};

float last_draw = 0;

struct NoisyOptions {
  std::string quirk = "none";
  void describe(Schema& s) {
    s.choice("quirk", quirk,
             {"none", "torch_rand", "cumsum", "rare_ops", "penalty", "reads_last", "twice", "layer_noise"},
             "One more thing that it does");
  }
};

class NoisyBlock final : public Block {
 public:
  NoisyBlock(const Scope& scope, const NoisyOptions& o, const Tensor& rope)
      : Block(scope),
        quirk_(o.quirk),
        norm_(add<RmsNorm>("norm", kNoisyDim, 1e-5)),
        attention_(add<Attention>("attention", AttentionShape{kNoisyDim, 2, 2, 16}, rope, kNoisyInit, kNoisyInit)),
        dropout_(add<Dropout>("dropout", 0.25)),
        mix_(add<Linear>("mix", kNoisyDim, kNoisyDim, kNoisyInit)),
        rate_(add_weight({{.name = "rate",
                           .shape = {kNoisyDim},
                           .role = Role::kVector,
                           .init = Init::uniform(std::log(0.01), 0),
                           .in_float32 = true,
                           .first_values = [](const Tensor& drawn) { return drawn.exp(); }}})),
        turn_(add_weight({{.name = "turn", .shape = {kNoisyDim, kNoisyDim}, .first_values = [](const Tensor& drawn) {
                             return at::eye(kNoisyDim, drawn.options());
                           }}})) {
    ends_with(mix_);
  }

  void forward(Residual& x, const Batch& batch) override {
    x += dropout_(attention_(norm_(x), batch), batch);
    Tensor h = (at::linear(x.value(), turn_.tensor()) * rate_.tensor()).to(context().dtype);
    if (quirk_ == "cumsum") h = at::layer_norm(h.cumsum(1), {kNoisyDim});
    if (quirk_ == "rare_ops") {
      const Tensor picked = h.gather(1, at::multinomial(h.detach().softmax(1), 1));
      h = at::conv1d(h.unsqueeze(1), h.new_ones({1, 1, 1})).squeeze(1) + std::get<0>(h.median(1, true)) + picked;
    }
    if (quirk_ == "layer_noise") last_draw = at::rand({}).item<float>();
    if (quirk_ == "twice") x += mix_(h);
    if (quirk_ == "penalty") h = h * (1 + mix_.weight().tensor().square().mean());
    x += quirk_ == "reads_last" ? mix_(h).tanh() : mix_(h);
  }

 private:
  std::string quirk_;
  RmsNorm& norm_;
  Attention& attention_;
  Dropout& dropout_;
  Linear& mix_;
  Weight &rate_, &turn_;
};

/// It hides a share of each sequence's tokens, as masked diffusion does.
class Noisy final : public SequentialModel {
 public:
  using Options = NoisyOptions;
  static Schema::Choices<Options> flavors() { return {{"only", {}}}; }

  Noisy(const Scope& scope, const Options& o)
      : SequentialModel(scope),
        uses_torch_(o.quirk == "torch_rand"),
        embedding_(add<Embedding>("tok_embeddings", 67, kNoisyDim, Init::normal(1))),
        random_(add<RandomNumbers>("noise")),
        layers_(add<Blocks>("layers")),
        head_(add<Head>("output", 67, kNoisyDim, kNoisyInit)) {
    for (int i = 0; i < 2; ++i) layers_.append<NoisyBlock>(o, rope_table(context(), 16, {}));
  }

  Parts parts() override { return {{&embedding_}, layers_, {}}; }
  Residual before_blocks(const Batch& batch) override {
    const Tensor draws = uses_torch_ ? at::rand_like(batch.tokens, at::kFloat) : random_.per_token(batch);
    const Tensor x = embedding_(batch.tokens.masked_fill(draws < random_.per_sequence(batch), 0));
    return Residual(x + random_.per_row(batch, kNoisyDim).to(x.dtype()));
  }
  Tensor after_blocks(Residual& x, const Batch& /*batch*/) override { return x.value(); }
  Head& head() override { return head_; }

 private:
  bool uses_torch_;
  Embedding& embedding_;
  RandomNumbers& random_;
  Blocks& layers_;
  Head& head_;
};

RHEA_REGISTER_MODEL("noisy", Noisy);

Config noisy_config(const std::string& device, const Strings& overrides = {}) {
  return config_for("model: {name: noisy}", device, overrides);
}

ON_EACH_DEVICE(Draws);

TEST_P(Draws, AreUniformAndUnrelatedAndDropoutFollowsThem) {
  const Tensor keys = at::arange(512);
  const Tensor numbers = kernels::uniform_rows(keys, 515, 7);
  EXPECT_TRUE(at::equal(kernels::uniform_rows(keys.to(device()), 515, 7).cpu(), numbers));
  EXPECT_TRUE(is_close(at::histc(numbers, 8, 0, 1), at::full({8}, 512 * 515 / 8.0), 0.01));
  const Tensor centred = numbers - 0.5;
  for (const Tensor& other : {centred.roll(1, 0), centred.roll(1, 1), kernels::uniform_rows(keys, 515, 8) - 0.5})
    EXPECT_NEAR(12 * (centred * other).mean().item<double>(), 0, 0.01);
  for (const at::ScalarType dtype : kDtypes) {
    for (const int64_t width : {1, 64, 515}) {
      const Tensor x = random({512, width}, dtype);
      const Op drop = [](const Tensors& t) { return Tensors{kernels::dropout_rows(t[0], t[1], 7, 0.3)}; };
      check_op(device(), {x, keys}, drop, {x.to(at::kDouble) * (numbers.slice(1, 0, width) >= 0.3) / 0.7},
               tolerance(dtype));
    }
  }
}

TEST_P(Draws, DifferFromStepToStepAndSurviveAResume) {
  struct OneSample final : DataSource {
    void read(int64_t /*sample*/, std::span<int64_t> tokens, std::span<int64_t> labels) const override {
      std::ranges::fill(tokens, 3);
      std::ranges::fill(labels, 4);
    }
  };
  const TempDir dir;
  const Strings frozen{"optimizer.lr=0", "debug.deterministic=true"};
  const Strings saving = frozen + Strings{"checkpoint.enable=true", "checkpoint.folder=" + dir.path().string()};
  const auto data = std::make_shared<OneSample>();
  TestRun run(noisy_config(device_name(), frozen), {.data = data});
  const Named third = run.steps(3).gradients();
  EXPECT_FALSE(all_close(run.steps(1).gradients(), third, 0.05));
  TestRun(noisy_config(device_name(), saving), {.data = data}).steps(3).trainer->finish();
  EXPECT_TRUE(
      all_close(TestRun(noisy_config(device_name(), saving), {.data = data}).steps(1).gradients(), run.gradients(), 0));
}

TEST_P(Draws, AreTheSameOnAnyMesh) {
  on_ranks(2, [&](const WorldPtr& world) {
    for (const Strings& mesh :
         {Degrees{1, 2, 1}.overrides(24, 3) + Strings{"activation_checkpoint.mode=full"},
          Degrees{1, 1, 2}.overrides(24, 1),
          Degrees{1, 1, 1}.overrides(24, 1) + Strings{"parallelism.context_parallel_degree=2"},
          Degrees{1, 1, 1}.overrides(24, 1) +
              Strings{"parallelism.pipeline_parallel_degree=2", "parallelism.pipeline_parallel_microbatch_size=6"}})
      check_parity(world, device_name(), noisy_config, {}, mesh);
  });
}

TEST_P(Draws, OfLibTorchAgreeAmongRanksThatShareSequences) {
  on_ranks(2, [&](const WorldPtr& world) {
    const Strings model{"model.quirk=torch_rand"};
    const Named alone = TestRun(noisy_config(device_name(), model)).steps(3).gradients();
    for (const char* mesh : {"parallelism.tensor_parallel_degree=2", "parallelism.context_parallel_degree=2"}) {
      TestRun run(noisy_config(device_name(), model + Strings{mesh}), {.world = world});
      EXPECT_TRUE(all_close(run.steps(3).gradients(), alone, 1e-4)) << mesh;
    }
  });
}

TEST(TorchDraws, DifferBetweenTheStagesOfAPipeline) {
  on_ranks(2, [&](const WorldPtr& world) {
    TestRun run(noisy_config("cpu", {"model.quirk=layer_noise", "parallelism.pipeline_parallel_degree=2"}),
                {.world = world});
    run.steps(1);
    const Tensor both = run.trainer->dims().world.all_gather(at::tensor(last_draw));
    EXPECT_FALSE(at::equal(both[0], both[1]));
  });
}

TEST(Declarations, AWeightChoosesItsDtypeAndItsFirstValues) {
  const TestRun run(noisy_config("cpu", {"training.mixed_precision_param=bfloat16"}));
  const Named weights = run.weights();
  EXPECT_TRUE(at::equal(weights.at("layers.0.turn"), at::eye(kNoisyDim)));
  const Tensor exponents = weights.at("layers.1.rate").log10();
  EXPECT_NEAR(exponents.min().item<double>(), -1.8, 0.2);
  EXPECT_NEAR(exponents.max().item<double>(), -0.2, 0.2);
  for (const Parameter* parameter : run.trainer->model().parameters())
    EXPECT_EQ(parameter->compute.local().scalar_type() == at::kBFloat16, !parameter->name.ends_with("rate"))
        << parameter->name;
}

TEST(Declarations, FirstValuesMayDrawAndTheirMistakesAreNamed) {
  const Context context;
  const auto first = [&](const FirstValues& function) {
    return Weight(context, {{.name = "mine", .shape = {4}, .first_values = function}}).value();
  };
  const FirstValues draw = [](const Tensor& zeros) { return at::rand_like(zeros); };
  EXPECT_TRUE(at::equal(first(draw), first(draw)));
  EXPECT_TRUE(throws<Error>([&] { first([](const Tensor& zeros) { return zeros.log(); }); }, {"mine", "not finite"}));
  EXPECT_TRUE(throws<Error>([&] { first([](const Tensor& zeros) { return zeros[0]; }); }, {"mine", "[4]"}));
  EXPECT_TRUE(throws<c10::Error>([&] { first([](const Tensor& zeros) { return zeros.view(7); }); }, {"mine"}));
}

TEST(Declarations, AFalseLastLayerIsRefusedWhenItWouldBeLeftOut) {
  for (const Strings& model : {Strings{"model.quirk=reads_last"}, {"model.quirk=twice"}}) {
    EXPECT_EQ(TestRun(noisy_config("cpu", model)).steps(1).metrics[0].skipped, 0);
    EXPECT_TRUE(
        throws([&] { TestRun(noisy_config("cpu", model + Strings{"activation_checkpoint.mode=full"})).steps(1); },
               {"layers.0", "ends_with()"}));
  }
}

TEST(Declarations, APlanSizesOpsThatHaveNoMetaKernel) {
  const auto plan = [](const std::string& quirk) {
    return make_plan(Options(noisy_config("cpu", {"model.quirk=" + quirk, "training.seq_len=256"})), 1, at::kFloat);
  };
  const Plan with_ops = plan("cumsum");
  EXPECT_EQ(with_ops.obstacle + plan("rare_ops").obstacle, "");
  constexpr double kKept = 2.0 * 4 * 256 * kNoisyDim * sizeof(float);  // Each block's layer_norm keeps its input.
  EXPECT_NEAR((with_ops.peak_bytes - plan("none").peak_bytes) / kKept, 1, 0.1);
}

ON_EACH_DEVICE(DeclarationsMesh);

TEST_P(DeclarationsMesh, AFloat8MatrixThatIsAlsoReadAsATensorIsGatheredAgain) {
  on_ranks(2, [&](const WorldPtr& world) {
    const Strings model{"model.quirk=penalty", "training.mixed_precision_param=bfloat16", "training.float8=true",
                        "debug.deterministic=true"};
    TestRun narrow(noisy_config(device_name(), model), {.world = world});
    TestRun wide(noisy_config(device_name(), model + Strings{"parallelism.fsdp_float8_all_gather=false"}),
                 {.world = world});
    EXPECT_TRUE(all_close(narrow.steps(3).weights(), wide.steps(3).weights(), 0));
  });
}

}  // namespace
}  // namespace rhea::test
