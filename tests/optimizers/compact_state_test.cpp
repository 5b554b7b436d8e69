// Compact masters, state and gradients, and offload. Each is held to the same run with everything in fp32 on the
// device.
#include "rhea/framework/checkpoint/reader.h"
#include "rhea/framework/runtime/host_memory.h"
#include "support/parity.h"
#include "support/process.h"

namespace rhea::test {
namespace {

const Strings kInBf16{"training.mixed_precision_param=bfloat16", "debug.deterministic=true"};
const Strings kOffload{"training.enable_cpu_offload=true"};
const Strings kOffloadInputs{"activation_checkpoint.mode=full", "activation_checkpoint.offload_inputs=true"};
const Strings kCompact{"optimizer.master_bits=24", "optimizer.state_dtype=int8", "training.gradient_dtype=bfloat16"};
const Strings kFloat8 = kValidatedFloat8 + Strings{"validation.freq=2"};
const Strings kExperts{"model.name=moe", "model.num_experts=4", "model.moe_inter_dim=24"};

/// Between them they move the weights in every way: a direction, new weights, set_weights(), and from outside the rule.
const std::vector<Strings> kRules{{"optimizer.ema.horizon=3", "optimizer.qk_clip.threshold=0.01"},
                                  {"optimizer.name=schedule_free"},
                                  kExperts + Strings{"optimizer.name=normuon"},
                                  {"optimizer.name=muon", "optimizer.hyperball=true"},
                                  {"optimizer.name=scion"},
                                  {"optimizer.name=dion2"},
                                  {"optimizer.name=soap"}};

bool keeps_weights(const Strings& rule) { return rule[0].ends_with("schedule_free"); }

Named as_float(Named tensors) {
  for (auto& entry : tensors) entry.second = entry.second.to(at::kFloat);
  return tensors;
}

/// Of all tensors together: |actual - expected| / |expected|.
double distance(const Named& actual, const Named& expected) {
  double error = 0, size = 0;
  for (const auto& [name, tensor] : expected) {
    error += (actual.at(name).to(at::kDouble) - tensor).square().sum().item<double>();
    size += tensor.to(at::kDouble).square().sum().item<double>();
  }
  return std::sqrt(error / size);
}

/// Steps the optimizer on the same random gradients in any run, so that no rounding is magnified by the model.
Named moved_by_random_gradients(const TestRun& run, int steps) {
  const Named start = as_float(run.weights());
  Optimizer& optimizer = run.trainer->optimizer();
  at::manual_seed(0);
  for (int step = 1; step <= steps; ++step) {
    for (Parameter* parameter : run.trainer->model().parameters()) {
      parameter->grad.assign(at::randn(parameter->layout().global_shape()).to(at::kBFloat16) + 0.25);
      parameter->has_grad = true;
    }
    optimizer.before_step(step);
    plain_step(optimizer, run.trainer->model().context().device, step);
    optimizer.after_step();
  }
  return difference(as_float(run.weights()), start);
}

void expect_the_same_run(TestRun& run, TestRun& plain) {
  for (TestRun* each : {&run, &plain}) each->steps(4).trainer->finish();
  EXPECT_TRUE(all_close(run.weights(), plain.weights(), 0));
  EXPECT_EQ(run.metrics.back().extra, plain.metrics.back().extra);
  EXPECT_EQ(run.trainer->is_captured(), plain.trainer->is_captured());
}

ON_EACH_DEVICE(CompactState);

TEST_P(CompactState, UnderFloat8OffloadLeavesOnlyTheCodesOnTheDevice) {
  for (const Strings& more :
       {Strings{}, kCompact + Strings{"training.global_batch_size=12"}, Strings{"optimizer.name=muon"}}) {
    const Strings job = kInBf16 + kFloat8 + more;
    TestRun plain(tiny_config(device_name(), job));
    TestRun run(tiny_config(device_name(), job + kOffload));
    expect_the_same_run(run, plain);
    EXPECT_TRUE(is_offloaded(run.trainer->parameter("layers.0.attention.wq.weight").compute.local()));
  }
}

TEST_P(CompactState, OffloadChangesNoBitOfAnUpdate) {
  for (const Strings& rule : kRules) {
    const Strings compact = kCompact + Strings{keeps_weights(rule) ? "optimizer.state_dtype=bfloat16" : kCompact[1]};
    for (const Strings& more : {kInBf16, kInBf16 + compact, Strings{"training.mixed_precision_param=float16"}}) {
      SCOPED_TRACE(join(rule + more));
      const TestRun plain(tiny_config(device_name(), rule + more));
      const TestRun run(tiny_config(device_name(), rule + more + kOffload));
      EXPECT_TRUE(all_close(moved_by_random_gradients(run, 3), moved_by_random_gradients(plain, 3), 0));
      EXPECT_TRUE(all_close(run.optimizer_state(), plain.optimizer_state(), 0));
      const auto [data, rests] = run.trainer->parameter("layers.0.attention.wq.weight").master.compact();
      EXPECT_TRUE(is_offloaded(rests.value_or(data)));
    }
  }
}

TEST_P(CompactState, UpdatesFollowThoseInFp32AsFarAsTheBitsAllow) {
  const std::vector<std::pair<std::string, double>> settings{
      {"optimizer.master_bits=24", 0.002}, {"optimizer.master_bits=16", 0.3}, {"optimizer.state_dtype=int8", 0.1}};
  for (const Strings& rule : kRules) {
    const Strings job = kInBf16 + rule + Strings{"optimizer.lr=0.01"};
    const Named expected = moved_by_random_gradients(TestRun(tiny_config(device_name(), job)), 8);
    for (const auto& [setting, tolerance] : settings) {
      if (keeps_weights(rule) && setting.ends_with("int8")) continue;
      const TestRun run(tiny_config(device_name(), job + Strings{setting}));
      const double error = distance(moved_by_random_gradients(run, 8), expected);
      EXPECT_LT(error, tolerance) << join(rule) << ", " << setting;
      EXPECT_GT(error, 0) << join(rule) << ", " << setting;
    }
  }
}

// A step of 1e-5 is below half the spacing of nearly all bf16 weights.
TEST_P(CompactState, ABf16MasterKeepsUpdatesThatRoundingToNearestWouldLose) {
  for (const Strings& rule :
       {Strings{"optimizer.lr=1e-5"}, {"optimizer.name=muon", "optimizer.hyperball=true", "optimizer.lr=2e-4"}}) {
    const auto moved = [&](const std::string& bits) {
      const TestRun run(tiny_config(
          device_name(),
          kInBf16 + rule + Strings{"optimizer.master_bits=" + bits, "model.ffn_dim=512", "model.n_layers=1"}));
      return moved_by_random_gradients(run, 60).at("layers.0.feed_forward.w1.weight").flatten();
    };
    const Tensor expected = moved("32");
    EXPECT_NEAR((moved("16").dot(expected) / expected.dot(expected)).item<double>(), 1, 0.1) << rule[0];
  }
}

TEST_P(CompactState, GradientsAreSummedInBf16OnOneRankAndOnMeshes) {
  on_ranks(4, [&](const WorldPtr& world) {
    const Strings pipeline{"parallelism.pipeline_parallel_degree=2",
                           "parallelism.pipeline_parallel_schedule=ZBVZeroBubble", "model.n_layers=4",
                           "model.tie_embeddings=true", "training.local_batch_size=8"};
    const std::vector<std::pair<Strings, WorldPtr>> jobs{
        {{"training.global_batch_size=32"}, nullptr},
        {kExperts + Strings{"training.global_batch_size=32"}, nullptr},
        {Degrees{2, 2, 1}.overrides(16, 2), world},
        {Degrees{1, 2, 2}.overrides(16, 2) + Strings{"training.mixed_precision_reduce=bfloat16"}, world},
        {pipeline, world}};
    for (const auto& [job, ranks] : jobs) {
      SCOPED_TRACE(join(job));
      TestRun plain(tiny_config(device_name(), kInBf16 + job), {.world = ranks});
      TestRun run(tiny_config(device_name(), kInBf16 + job + Strings{"training.gradient_dtype=bfloat16"}),
                  {.world = ranks});
      EXPECT_TRUE(all_close(run.steps(1).gradients(), plain.steps(1).gradients(), 0x1p-6));
      for (const Parameter* parameter : run.steps(2).trainer->model().parameters()) {
        const bool is_matrix = parameter->role == Role::kMatrix || parameter->role == Role::kExpert;
        EXPECT_EQ(parameter->grad.local().scalar_type(), is_matrix ? at::kBFloat16 : at::kFloat) << parameter->name;
      }
      EXPECT_EQ(run.trainer->is_captured(), on_gpu());
    }
  });
}

TEST_P(CompactState, OffloadedRunsEqualPlainOnesOnEveryMesh) {
  on_ranks(4, [&](const WorldPtr& world) {
    const Strings offload = kOffload + kOffloadInputs;
    const Strings pipeline{"parallelism.pipeline_parallel_degree=2", "training.local_batch_size=12",
                           "parallelism.pipeline_parallel_microbatch_size=3"};
    check_parity(world, device_name(), tiny_config, {"optimizer.name=muon"},
                 offload + Degrees{1, 2, 2}.overrides(24, 2));
    check_parity(world, device_name(), tiny_config, {"model.n_layers=4"}, offload + pipeline);
    check_parity(world, device_name(), relay_config, {}, offload + Degrees{2, 2, 1}.overrides(24, 2));

    // Under FP8 the bf16 matrices leave the device too, and validation fetches them.
    const Strings job = kInBf16 + Degrees{1, 4, 1}.overrides(8, 2) + Strings{"activation_checkpoint.mode=full"};
    for (const Strings& more : {Strings{}, kFloat8}) {
      TestRun plain(tiny_config(device_name(), job + more), {.world = world});
      TestRun run(tiny_config(device_name(), job + more + offload), {.world = world});
      expect_the_same_run(run, plain);
    }
    const Strings replicas = kInBf16 + kFloat8 + Degrees{4, 1, 1}.overrides(16, 2);
    TestRun plain(tiny_config(device_name(), replicas), {.world = world});
    TestRun run(tiny_config(device_name(), replicas + kOffload), {.world = world});
    expect_the_same_run(run, plain);
  });
}

TEST_P(CompactState, OffloadedInputsChangeNoBitAndTheirMemoryIsUsedAgain) {
  const Strings job =
      kInBf16 + Strings{"model.n_layers=4", "training.global_batch_size=8", "training.freeze=['tok_emb|layers.0']"};
  TestRun plain(tiny_config(device_name(), job));
  TestRun run(tiny_config(device_name(), job + kOffloadInputs));
  const int64_t before = offloaded_bytes();
  run.steps(1);
  const int64_t first = offloaded_bytes() - before;
  EXPECT_TRUE(all_close(run.steps(3).weights(), plain.steps(4).weights(), 0));
  EXPECT_GT(first, 0);
  EXPECT_EQ(offloaded_bytes() - before, first);
  EXPECT_EQ(run.trainer->is_captured(), on_gpu());
}

Strings saving_in(const fs::path& folder) { return {"checkpoint.enable=true", "checkpoint.folder=" + folder.string()}; }

TEST_P(CompactState, AResumeIsExact) {
  const Strings fp8{"model.dim=64", "model.head_dim=16", "model.ffn_dim=96", "training.seq_len=16",
                    "training.float8=true"};
  for (const Strings& more :
       {kCompact + kOffload + kRules[0] + Strings{"checkpoint.async_mode=async"}, kCompact + kRules[2], kCompact + fp8,
        kOffload + kRules[1], Strings{"optimizer.master_bits=16"} + kRules[3]}) {
    const TempDir dir;
    const Strings job = kInBf16 + more + Strings{"training.global_batch_size=8"};
    TestRun unbroken(tiny_config(device_name(), job));
    TestRun(tiny_config(device_name(), job + saving_in(dir.path()))).steps(3).trainer->finish();
    TestRun resumed(tiny_config(device_name(), job + saving_in(dir.path())));
    EXPECT_TRUE(all_close(resumed.steps(2).weights(), unbroken.steps(5).weights(), 0)) << join(more);
    EXPECT_TRUE(all_close(resumed.optimizer_state(), unbroken.optimizer_state(), 0)) << join(more);
  }
}

TEST(CompactResume, ACheckpointLoadsOnAnyMeshAndUnderAnySetting) {
  on_ranks(4, [](const WorldPtr& world) {
    const Strings job = kInBf16 + kExperts + Strings{"optimizer.name=muon"} + saving_in(shared_folder() / "compact");
    struct Leg {
      Strings settings;
      double weight_error, state_error;  // What loading into these settings may lose.
    };
    const std::vector<Leg> legs{
        {Degrees{1, 4, 1}.overrides(8, 1), 0, 0},
        {Degrees{1, 2, 2}.overrides(8, 1) + kCompact, 0x1p-16, 0x1p-4},
        {Degrees{2, 2, 1}.overrides(8, 1) + kCompact + kOffload + Strings{"parallelism.expert_parallel_degree=2"}, 0,
         0x1p-14},
        {Degrees{4, 1, 1}.overrides(8, 1) + Strings{"optimizer.master_bits=16", "optimizer.state_dtype=bfloat16"},
         0x1p-8, 0},
        {Degrees{1, 2, 2}.overrides(8, 1), 0, 0}};
    Named weights, state;
    for (const auto& [settings, weight_error, state_error] : legs) {
      TestRun run(tiny_config("cpu", job + settings), {.world = world});
      if (!weights.empty()) {
        EXPECT_TRUE(all_close(run.weights(), weights, weight_error)) << join(settings);
        EXPECT_TRUE(all_close(run.optimizer_state(), state, state_error)) << join(settings);
      }
      run.steps(1).trainer->finish();
      weights = run.weights();
      state = run.optimizer_state();
    }
  });
}

// Only a GPU's kernel writes the copies, so this looks at what it would be told.
TEST(ComputeCopies, KeepTheirDtypeBehindAParameterInFp32) {
  const Context context{.dtype = at::kBFloat16};
  Weight rate(context, {{.name = "rate", .shape = {4}, .role = Role::kVector, .in_float32 = true}});
  Weight gain(context, {{.name = "gain", .shape = {4}, .role = Role::kVector}});
  const Cohort cohort{.parameters = {&rate.parameters().front(), &gain.parameters().front()}};
  EXPECT_EQ(cohort.args(at::zeros({6})).copy_dtype, kernels::Dtype::kBFloat16);
}

TEST(CompactErrors, NameTheirCause) {
  const std::vector<std::pair<Strings, Strings>> cases{
      {{"optimizer.master_bits=24"}, {"optimizer.master_bits 24", "bfloat16", "float32"}},
      {{"optimizer.name=schedule_free", "optimizer.state_dtype=int8"}, {"schedule_free", "int8", "bfloat16"}},
      {{"optimizer.name=test_lamb", "optimizer.state_dtype=int8"}, {"test_lamb", "keeps weights"}},
      {{"optimizer.master_bits=8"}, {"32, 24, 16"}},
      {{"training.gradient_dtype=bfloat16", "training.mixed_precision_param=float16"}, {"training.gradient_dtype"}},
      {{"activation_checkpoint.offload_inputs=true"}, {"needs blocks that are recomputed"}}};
  for (const auto& [overrides, words] : cases)
    EXPECT_TRUE(throws([&] { TestRun(tiny_config("cpu", overrides)); }, words)) << join(overrides);

  const TempDir dir;
  TestRun run(tiny_config("cpu", kInBf16 + kCompact + saving_in(dir.path())));
  const ShardedTensor state = run.steps(1).trainer->optimizer().state()[2].value;
  state.assign(at::full(state.global_shape(), NAN));
  EXPECT_TRUE(throws<Error>([&] { run.trainer->finish(); }, {"was not saved", "state1 is not finite"}));
}

}  // namespace
}  // namespace rhea::test
