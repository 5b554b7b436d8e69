// Frozen weights and LoRA. Each is held to the same model with all its weights trained.
#include "rhea/framework/checkpoint/reader.h"
#include "rhea/framework/inference/trained_model.h"
#include "rhea/framework/nn/matmul/lora.h"
#include "rhea/framework/plan/plan.h"
#include "support/parity.h"
#include "support/process.h"

namespace rhea::test {
namespace {

const Strings kMoe{"model.name=moe", "model.num_experts=4", "model.moe_inter_dim=24", "model.load_balance_coeff=0"};
const Strings kLora{"lora.rank=3", "lora.alpha=5"};
constexpr double kScale = 5.0 / 3;

Strings freezing(const std::string& pattern) { return {str("training.freeze=['", pattern, "']")}; }

void assign(const TestRun& run, const Named& weights) {
  for (const auto& [name, values] : weights) {
    const Parameter& parameter = run.trainer->parameter(name);
    parameter.master.assign(values);
    parameter.refresh();
  }
}

/// B starts at zero, which would leave A without a gradient.
void fill_adapters(const TestRun& run) {
  at::manual_seed(0);
  for (const auto& [name, values] : run.weights()) {
    if (name.ends_with("lora_B.weight")) assign(run, {{name, at::randn_like(values) / 20}});
  }
}

ON_EACH_DEVICE(FineTuning);

TEST_P(FineTuning, FrozenWeightsStayAndTheOthersTrainAsBesideARateOfZero) {
  const std::vector<std::tuple<MakeConfig, Strings, std::string>> cases{
      {tiny_config, {"model.qkv_bias=true"}, R"(tok_emb|layers\.0\.|wk|w3|output)"},
      {tiny_config, {"model.tie_embeddings=true", "activation_checkpoint.mode=full"}, "tok_emb|layers"},
      {tiny_config, kMoe + Strings{"training.global_batch_size=8"}, "w13|router|norm"},
      {probe_config, {}, R"(tok_emb|layers\.0\.|gain|mix)"}};
  for (const auto& [make, model, pattern] : cases) {
    SCOPED_TRACE(pattern);
    const Strings unclipped = model + Strings{"training.max_norm=0"};
    TestRun run(make(device_name(), unclipped + freezing(pattern)));
    TestRun idle(make(device_name(), unclipped + Strings{str("optimizer.groups=[{lr: 0, pattern: '", pattern, "'}]")}));
    EXPECT_TRUE(all_close(run.steps(4).weights(), idle.steps(4).weights(), 1e-5));
    EXPECT_EQ(run.trainer->is_captured(), on_gpu());

    Named expected = idle.gradients();
    std::erase_if(expected, [&](const auto& entry) { return run.trainer->parameter(entry.first).is_frozen; });
    EXPECT_TRUE(all_close(run.gradients(), expected, 1e-4));
    double squares = 0;
    for (const auto& entry : expected) squares += entry.second.square().sum().item<double>();
    EXPECT_NEAR(run.metrics.back().grad_norm / std::sqrt(squares), 1, 1e-4);
    for (const auto& entry : run.optimizer_state())
      EXPECT_FALSE(NamePattern(pattern, "").matches(entry.first)) << entry.first;
  }
}

TEST(FrozenPlan, TheyTakeTwoBytesAndNoActivationsBeforeTheFirstTrainedOne) {
  const auto plan_of = [](int frozen_layers, const std::string& more) {
    const Strings frozen = freezing(str(more, R"(layers\.[0-)", frozen_layers - 1, R"(]\.)"));
    const Strings sizes{str("model.n_layers=", frozen_layers + 2), "training.seq_len=512"};
    return make_plan(Options(tiny_config("cpu", frozen + sizes)), 1, at::kBFloat16);
  };
  const auto growth = [&](const std::string& more) {
    const Plan shallow = plan_of(2, more), deep = plan_of(7, more);
    EXPECT_EQ(deep.trained_parameters, shallow.trained_parameters);
    EXPECT_EQ(deep.persistent_bytes() - shallow.persistent_bytes(), 2 * (deep.parameters - shallow.parameters));
    return (deep.peak_bytes - deep.persistent_bytes()) - (shallow.peak_bytes - shallow.persistent_bytes());
  };
  EXPECT_LT(growth("tok_embeddings|"), growth("") / 100);  // What is left is the allocator's rounding.
}

// A weight that is trained at a rate of zero stays on the device, and gets the same FP8 copy.
TEST_P(FineTuning, UnderFloat8TheDeviceKeepsOneByteOfAFrozenMatrixAndCheckpointsAllItsBits) {
  const Strings fp8 =
      kValidatedFloat8 + Strings{"training.max_norm=0", "debug.deterministic=true", "validation.freq=2"};
  const std::string pattern = "attention.w|feed_forward";
  for (const Strings& model : {Strings{}, kMoe + Strings{"model.moe_inter_dim=32"}}) {
    const TempDir dir;
    const Strings frozen = fp8 + model + freezing(pattern + "|experts");
    TestRun run(tiny_config(device_name(),
                            frozen + Strings{"checkpoint.enable=true", "checkpoint.folder=" + dir.path().string()}));
    TestRun idle(tiny_config(
        device_name(), fp8 + model + Strings{str("optimizer.groups=[{lr: 0, pattern: '", pattern, "|experts'}]")}));
    const Named start = run.weights();
    run.steps(4).trainer->finish();
    idle.steps(4).trainer->finish();
    EXPECT_NEAR(run.metrics.back().loss, idle.metrics.back().loss, 1e-4);
    EXPECT_NEAR(run.metrics.back().extra.at(0).second, idle.metrics.back().extra.at(0).second, 1e-4);
    EXPECT_EQ(run.trainer->is_captured(), on_gpu());

    const std::string name = "layers.1.attention.wo.weight";
    const Tensor saved = at::empty_like(start.at(name));
    open_checkpoint_at(dir.path(), "").read(kModelPrefix + name, Box::whole(saved.sizes().vec()), saved);
    EXPECT_TRUE(at::equal(saved, start.at(name)));
  }
  const Strings lora{"model.flavor=1b", "lora.rank=8", "training.float8=true"};
  const Plan plan = make_plan(Options(Config::from_arguments(lora)), 1, at::kBFloat16);
  constexpr double kInMatrices = 16.0 * 2048 * (2 * 2048 + 2 * 512 + 3 * 8192);
  EXPECT_EQ(plan.frozen_bytes, 2 * static_cast<double>(plan.parameters - plan.trained_parameters) - kInMatrices);
  EXPECT_EQ(plan.offloaded_bytes, 2 * kInMatrices);
}

// With dW from the merged model, dA = s B^T dW and dB = s dW A^T.
void expect_gradients_of_merged_model(MakeConfig make, const std::string& device, const Strings& model,
                                      const Strings& more, double tolerance) {
  SCOPED_TRACE(join(model + more));
  TestRun run(make(device, model + kLora + more));
  TestRun merged(make(device, model));
  fill_adapters(run);
  const Named start = run.weights();
  Named whole = merged.weights();
  for (auto& [name, values] : whole) {
    const auto [a, b] = adapter_names(name);
    values = start.contains(a) ? start.at(name) + kScale * start.at(b).matmul(start.at(a)) : start.at(name);
  }
  assign(merged, whole);
  Named expected;
  for (const auto& [name, gradient] : merged.steps(1).gradients()) {
    const auto [a, b] = adapter_names(name);
    if (!start.contains(a)) continue;
    expected[a] = kScale * start.at(b).mT().matmul(gradient);
    expected[b] = kScale * gradient.matmul(start.at(a).mT());
  }
  EXPECT_TRUE(all_close(run.steps(1).gradients(), expected, tolerance));
  EXPECT_NEAR(run.metrics[0].loss / merged.metrics[0].loss, 1, tolerance / 10);
  EXPECT_EQ(run.steps(2).trainer->is_captured(), device == "cuda");
}

TEST_P(FineTuning, AdaptersGetTheGradientsOfTheMergedModel) {
  const auto check = [&](const Strings& model, const Strings& more = {}, double tolerance = 1e-4) {
    expect_gradients_of_merged_model(tiny_config, device_name(), model, more, tolerance);
  };
  check({"model.qkv_bias=true", "model.mlp_bias=true", "training.global_batch_size=8"});
  check({}, {"lora.pattern=wq|wv|w2", "activation_checkpoint.mode=full"});
  check({}, {"lora.pattern=layers.1.*w3", "activation_checkpoint.mode=selective",
             "activation_checkpoint.selective_ac_option=op"});
  check(kMoe);
  check(kMoe, {"lora.pattern=experts.w2"});
  check({"model.name=gpt_oss", "model.num_experts=4", "model.top_k=2", "model.ffn_dim=24"});
  const Strings round{"model.dim=64", "model.head_dim=16", "model.ffn_dim=96", "training.seq_len=16"};
  check(round, {"training.mixed_precision_param=bfloat16"}, 3e-2);
  check(round, {"training.mixed_precision_param=bfloat16", "training.float8=true"}, 0.2);

  // At this size Hopper's matmuls take the adapters into their sums.
  const Strings large{"model.dim=128", "model.head_dim=32", "model.ffn_dim=144", "training.seq_len=64"};
  const Strings bf16{"training.mixed_precision_param=bfloat16"};
  const Strings cheap{"activation_checkpoint.mode=selective", "activation_checkpoint.selective_ac_option=op"};
  check(large, bf16 + Strings{"lora.rank=8", "lora.alpha=" + str(8 * kScale)}, 3e-2);
  for (const Strings& more : {Strings{}, cheap, Strings{"lora.pattern=w2"}, Strings{"lora.pattern=w1"}}) {
    check(large, bf16 + more, 3e-2);
    check(large, bf16 + more + Strings{"training.float8=true"}, 0.2);
  }
  expect_gradients_of_merged_model(probe_config, device_name(), {}, {}, 1e-4);
}

TEST_P(FineTuning, EveryMeshGivesTheOneProcessResult) {
  on_ranks(4, [&](const WorldPtr& world) {
    const auto check = [&](const Strings& model, const Strings& mesh) {
      check_parity(world, device_name(), tiny_config, model, mesh, nullptr, /*noise=*/0.02);
    };
    const Strings hybrid = Degrees{2, 2, 1}.overrides(24, 2), tp = Degrees{1, 2, 2}.overrides(24, 2);
    const Strings pipeline{"parallelism.pipeline_parallel_degree=2", "training.local_batch_size=12",
                           "parallelism.pipeline_parallel_schedule=ZBVZeroBubble",
                           "parallelism.pipeline_parallel_microbatch_size=3",
                           "parallelism.fsdp_reshard_after_forward=always"};
    const Strings frozen = freezing(R"(tok_emb|layers\.0\.|wk)") + Strings{"model.n_layers=4"};
    for (const Strings& mesh : {hybrid, tp, pipeline}) check(frozen, mesh);
    check(kLora + Strings{"optimizer.name=muon"}, tp);
    check(kLora + Strings{"lora.pattern=layers.1"}, hybrid + Strings{"activation_checkpoint.mode=full"});
    check(kLora + Strings{"model.n_layers=4"}, pipeline);
    check(kLora, {"parallelism.context_parallel_degree=2", "training.local_batch_size=12"});
    check(kLora + kMoe, {"parallelism.expert_parallel_degree=2", "parallelism.expert_dispatch=fixed",
                         "parallelism.expert_kept_load=1", "training.local_batch_size=6"});
  });
}

Strings saving_to(const fs::path& folder) {
  return {"checkpoint.enable=true", "checkpoint.folder=" + folder.string(), "debug.deterministic=true"};
}

TEST_P(FineTuning, ACheckpointHoldsOnlyAdaptersAndGoesOnOnlyOnItsOwnBase) {
  const TempDir dir;
  const auto config = [&](const Strings& overrides) { return tiny_config(device_name(), overrides); };
  for (const int steps : {1, 2}) TestRun(config(saving_to(dir.path() / str(steps)))).steps(steps).trainer->finish();
  const fs::path base = CheckpointFolder(dir.path() / "1").of_step(1);
  for (const Strings& start : {Strings{}, {"checkpoint.initial_load_path=" + base.string()}}) {
    const fs::path folder = dir.path() / str("lora", start.size());
    const Strings run = kLora + start + saving_to(folder);
    TestRun unbroken(config(kLora + start + Strings{"debug.deterministic=true"}));
    TestRun(config(run)).steps(3).trainer->finish();
    EXPECT_TRUE(all_close(TestRun(config(run)).steps(2).weights(), unbroken.steps(5).weights(), 0));
    for (const CheckpointReader saved = open_checkpoint_at(folder, ""); const auto& entry : saved.manifest().tensors)
      EXPECT_TRUE(!entry.first.starts_with(kModelPrefix) || mentions(entry.first, {".lora_"})) << entry.first;

    const Strings other =
        start.empty() ? Strings{"debug.seed=1"} : Strings{str("lora.base_path=", (dir.path() / "2").string())};
    EXPECT_TRUE(throws([&] { TestRun(config(run + other)); }, {"another base"}));
    EXPECT_TRUE(throws([&] { TestRun(config(run + Strings{"lora.alpha=6"})); }, {"lora.alpha: 5 -> 6"}));
    EXPECT_TRUE(throws([&] { TestRun(config(start + saving_to(folder))); }, {"only LoRA's adapters"}));
  }

  const Strings run = kLora + saving_to(dir.path() / "lora1");
  const Shape ids{3, 1, 4};
  const Tensor logits = TrainedModel(Options(config(saving_to(dir.path() / "lora1")))).logits(ids);
  EXPECT_FALSE(is_close(logits, TrainedModel(Options(config(saving_to(dir.path() / "1")))).logits(ids), 1e-3));
  fs::rename(base, dir.path() / "moved");
  EXPECT_TRUE(throws([&] { TestRun(config(run)); }, {"is not a folder", "lora.base_path"}));
  const Strings found = run + Strings{"lora.base_path=" + (dir.path() / "moved").string()};
  EXPECT_TRUE(is_close(TrainedModel(Options(config(found))).logits(ids), logits, 0));
  EXPECT_EQ(TestRun(config(found + Strings{"training.mixed_precision_param=bfloat16"})).trainer->steps_taken(), 3);
}

TEST(FrozenResume, EachChangeOfThePatternsStartsTheOptimizerAfresh) {
  const TempDir dir;
  const Strings run = saving_to(dir.path()) + Strings{"checkpoint.exclude_from_loading=optimizer"};
  for (int64_t steps = 0; const std::string pattern : {"tok_emb", "wq", "wo"}) {
    TestRun resumed(tiny_config("cpu", run + freezing(pattern)));
    resumed.steps(1).trainer->finish();
    EXPECT_EQ(resumed.trainer->steps_taken(), ++steps);
  }
}

TEST_P(FineTuning, FrozenFloat8MatricesAreShardedLikeOthers) {
  on_ranks(2, [&](const WorldPtr& world) {
    const Strings job = kLora + kValidatedFloat8 +
                        Strings{"validation.freq=1", "training.local_batch_size=2", "training.global_batch_size=4"};
    TestRun alone(tiny_config(device_name(), job + Strings{"validation.local_batch_size=4"}));
    alone.steps(3);
    for (const Strings& mesh : {Strings{"parallelism.fsdp_float8_all_gather=false"},
                                {"parallelism.pipeline_parallel_degree=2", "validation.local_batch_size=4"}}) {
      TestRun run(tiny_config(device_name(), job + mesh), {.world = world});
      EXPECT_TRUE(all_close(run.steps(3).gradients(), alone.gradients(), 0.2)) << mesh[0];
      EXPECT_NEAR(run.metrics.back().extra.at(0).second, alone.metrics.back().extra.at(0).second, 2e-3);
    }
  });
}

TEST(FineTuningMesh, AdaptersResumeOnAnotherMesh) {
  on_ranks(4, [](const WorldPtr& world) {
    const Strings run = kLora + kMoe + saving_to(shared_folder() / "lora");
    Named saved;
    {
      TestRun first(tiny_config("cpu", run + Degrees{1, 2, 2}.overrides(8, 1)), {.world = world});
      first.steps(2).trainer->finish();
      saved = first.weights();
    }
    const Strings mesh = Degrees{2, 2, 1}.overrides(8, 1) + Strings{"parallelism.expert_parallel_degree=2"};
    EXPECT_TRUE(all_close(TestRun(tiny_config("cpu", run + mesh), {.world = world}).weights(), saved, 0));
  });
}

TEST(FineTuningErrors, NameTheirCause) {
  const std::vector<std::pair<Strings, std::string>> cases{
      {freezing("tok_embedings"), "matches no parameter"},
      {freezing("*"), "not a regular expression"},
      {freezing("."), "nothing is left to train"},
      {freezing("wq") + Strings{"optimizer.qk_clip.threshold=1"}, "which is frozen"},
      {{"lora.alpha=4"}, "lora.rank"},
      {kLora + Strings{"lora.pattern=q_proj"}, "layers.N.attention.wq.weight"},
      {kLora + Strings{"lora.base_path=/"}, "checkpoint.initial_load_path"},
      {kLora + Strings{"training.mixed_precision_param=float16"}, "bfloat16 or float32"},
      {kLora + Strings{"mup.base.n_layers=1"}, "mup.base"},
      {kLora + kMoe + Strings{"training.float8=true", "model.dim=64", "model.head_dim=16", "model.moe_inter_dim=32"},
       "Leave them out with lora.pattern"}};
  for (const auto& [overrides, words] : cases)
    EXPECT_TRUE(throws([&] { TestRun(tiny_config("cpu", overrides)); }, {words})) << join(overrides);
}

}  // namespace
}  // namespace rhea::test
