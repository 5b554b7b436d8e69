#include "rhea/kernels/rope/rope.h"
#include "support/formulas.h"
#include "support/process.h"

namespace rhea::test {
namespace {

llama::Options options_of(const Config& config) {
  llama::Options options;
  Schema::read(*config.root().find("model"), [&](Schema& s) { options.describe(s); });
  return options;
}

/// Compares a step's loss, gradients and gradient norm with those of the plain Llama.
void check_against_formula(const Config& config, const std::shared_ptr<DataSource>& data, double tolerance) {
  TestRun run(config, {.data = data});
  const Named weights = formula::enlarge_weights(run);
  const BatchPlan plan = run.trainer->options().training.batch_plan({});
  const Tensor batch = Loader(data, plan, {}, 67, at::kCPU).load(0).flatten(1, 2);
  const Tensor loss = formula::llama_loss(weights, options_of(config), batch[0], batch[1]);
  loss.backward();
  Named expected;
  double squares = 0;
  for (const auto& [name, weight] : weights) squares += (expected[name] = weight.grad()).square().sum().item<double>();

  const StepMetrics metrics = run.steps(1).metrics.back();
  EXPECT_NEAR(metrics.loss / loss.item<double>(), 1, tolerance / 5);
  EXPECT_NEAR(metrics.grad_norm / std::sqrt(squares), 1, tolerance);
  EXPECT_TRUE(all_close(run.gradients(), expected, tolerance));
}

ON_EACH_DEVICE(Llama);

TEST_P(Llama, MatchesAPlainImplementation) {
  const auto data = masked_source(67, [](int64_t /*sample*/) { return 12; });
  for (const Strings& variant : {Strings{},
                                 {"model.tie_embeddings=true", "model.qkv_bias=true", "training.loss_chunk_tokens=7"},
                                 {"model.qk_norm=true", "model.n_kv_heads=1", "model.head_dim=256"},
                                 {"model.sliding_window=3", "model.full_attention_layers=[0]"},
                                 {"model.head_dim=10", "model.n_kv_heads=4"},
                                 {"model.rope_theta=100", "model.rope_scaling.factor=8",
                                  "model.rope_scaling.original_max_position_embeddings=40"}}) {
    SCOPED_TRACE(join(variant));
    check_against_formula(tiny_config(device_name(), variant), data, 2e-5);
  }
}

TEST_P(Llama, MatchesAPlainImplementationInSixteenBits) {
  const auto data = masked_source(67, [](int64_t /*sample*/) { return 12; });
  const Strings features{"model.qk_norm=true", "model.qkv_bias=true", "grad_scaler.init_scale=1024"};
  check_against_formula(tiny_config(device_name(), features + Strings{"training.mixed_precision_param=bfloat16"}), data,
                        4e-2);
  check_against_formula(tiny_config(device_name(), features + Strings{"training.mixed_precision_param=float16"}), data,
                        5e-3);
}

TEST_P(Llama, TheLossIsAMeanOverValidTokensAndNotOverMicroBatches) {
  const auto data = masked_source(67, [](int64_t sample) { return Shape{1, 0, 9}[sample % 3]; });
  check_against_formula(tiny_config(device_name(), {"training.local_batch_size=1", "training.global_batch_size=3"}),
                        data, 2e-5);
}

TEST_P(Llama, RotaryAnglesStayExactAtLargePositionsInBf16) {
  const RopeOptions options{.scaling = {.factor = 8}};
  const Tensor table = rope_table({.device = device(), .dtype = at::kBFloat16, .max_length = 4097}, 128, options);
  const Tensor angles = formula::rope_angles(4097, 128, options)[4096];
  EXPECT_TRUE(is_close(table[4096], at::cat({angles.cos(), angles.sin()}), 1e-7));
  const Tensor qkv = at::randn({1, 4097, 3, 128}).to(device(), at::kBFloat16);
  const Tensor expected = formula::rotate(formula::leaf(qkv.slice(1, 4096).slice(2, 0, 2)), angles.unsqueeze(0));
  kernels::rope_into(qkv, qkv, 1, table, {}, 0);
  EXPECT_TRUE(is_close(qkv.slice(1, 4096).slice(2, 0, 2), expected, 0x1p-8));
}

TEST_P(Llama, InitDependsOnTheSeedAndTheNameAlone) {
  const Named weights = TestRun(tiny_config(device_name())).weights();
  const Named deeper = TestRun(tiny_config(device_name(), {"model.n_layers=3", "model.qkv_bias=true"})).weights();
  const Named reseeded = TestRun(tiny_config(device_name(), {"debug.seed=1"})).weights();
  for (const auto& [name, weight] : weights) {
    EXPECT_TRUE(at::equal(weight, deeper.at(name))) << name;
    EXPECT_EQ(at::equal(weight, reseeded.at(name)), weight.dim() == 1) << name;
  }
  EXPECT_FALSE(at::equal(weights.at("layers.0.attention.wk.weight"), weights.at("layers.0.attention.wv.weight")));
  EXPECT_NEAR(weights.at("layers.1.attention.wo.weight").std().item<double>(), 0.01, 0.001);
}

TEST(LlamaFlavors, HaveThePublishedSizes) {
  const std::map<std::string, int64_t> sizes{{"debugmodel", 6'163'712},
                                             {"160m", 162'220'800},
                                             {"1b", 1'498'482'688},
                                             {"8B", 8'030'261'248},
                                             {"70b", 70'553'706'496}};
  for (const auto& [flavor, size] : sizes) {
    EXPECT_EQ(make_plan(Options(Config().set("model.flavor", flavor)), 1, at::kBFloat16, false).parameters, size)
        << flavor;
  }
}

}  // namespace
}  // namespace rhea::test
