#include <thread>

#include "rhea/framework/checkpoint/folder.h"
#include "support/process.h"
#include "support/vectors.h"

namespace rhea::test {
namespace {

ON_EACH_DEVICE(Scaler);

TEST_P(Scaler, FollowsReferenceVectors) {
  ASSERT_FALSE(vector_index()["grad_scaler"].empty());
  for (const auto& c : vector_index()["grad_scaler"]) {
    GradScaler scaler({Toggle::kOn, c["init_scale"], c["growth"], c["backoff"], c["interval"]}, at::kFloat, device());
    for (size_t step = 0; step < c["scale"].size(); ++step) {
      scaler.found_inf().fill_(c["found_inf"][step].get<int>());
      scaler.update();
      EXPECT_EQ(scaler.scale().item<float>(), c["scale"][step].get<float>()) << c["name"] << ", step " << step;
    }
  }
}

TEST_P(Scaler, UnscalingComesBeforeClipping) {
  const Strings base{"training.max_norm=0.1", "optimizer.eps=1e-3", "grad_scaler.enable=true"};
  TestRun plain(tiny_config(device_name(), base + Strings{"grad_scaler.init_scale=1"}));
  TestRun scaled(tiny_config(device_name(), base + Strings{"grad_scaler.init_scale=65536"}));
  const Named start = plain.weights();
  EXPECT_TRUE(
      all_close(difference(scaled.steps(3).weights(), start), difference(plain.steps(3).weights(), start), 1e-6));
  EXPECT_EQ(scaled.metrics.back().loss_scale, 65536);
  EXPECT_FLOAT_EQ(scaled.metrics.back().grad_norm, plain.metrics.back().grad_norm);
}

TEST_P(Scaler, ANonFiniteStepChangesOnlyTheScaleAndTheCount) {
  const Tensor poison = at::ones({1}, device());
  const ProbeHook hook([&](const Tensor& hidden, Weight& /*spare*/) { return scale_gradient(hidden, poison); });
  for (const std::string dtype : {"float16", "bfloat16"}) {
    TestRun run(probe_config(device_name(), {"training.mixed_precision_param=" + dtype, "grad_scaler.init_scale=256"}));
    const Named weights = run.steps(3).weights();
    const Named state = run.optimizer_state();
    poison.fill_(INFINITY);
    EXPECT_FALSE(std::isfinite(run.steps(1).metrics.back().grad_norm));
    EXPECT_TRUE(all_close(run.weights(), weights, 0));
    EXPECT_TRUE(all_close(run.optimizer_state(), state, 0));
    poison.fill_(1);
    EXPECT_FALSE(all_close(run.steps(1).weights(), weights, 0));
    EXPECT_EQ(run.metrics.back().skipped, 1);
    EXPECT_EQ(run.metrics.back().loss_scale, dtype == "float16" ? 128 : 1);
    EXPECT_TRUE(read_metrics(run.folder.path())[3]["grad_norm"].is_null());
  }
}

TEST_P(Scaler, EndlessOverflowStopsAtTheFloorAndThenFails) {
  const ProbeHook hook([](const Tensor& hidden, Weight& /*spare*/) { return hidden * NAN; });
  for (const std::string dtype : {"float16", "bfloat16"}) {
    TestRun run(probe_config(device_name(), {"training.mixed_precision_param=" + dtype, "grad_scaler.init_scale=16",
                                             "grad_scaler.min_scale=4", "grad_scaler.max_consecutive_skips=6"}));
    EXPECT_TRUE(throws<Error>([&] { run.trainer->train(); }, {"6 steps in a row", "max_consecutive_skips"}));
    EXPECT_EQ(run.metrics.back().skipped, on_gpu() ? 7 : 6);  // On a GPU, the next step has been queued by then.
    EXPECT_EQ(run.metrics.back().loss_scale, dtype == "float16" ? 4 : 1);
    EXPECT_TRUE(mentions(run.log->text, {"skipped 6"}));
  }
}

TEST_P(Scaler, ADivergedRunKeepsItsLastGoodCheckpoints) {
  const Tensor poison = at::ones({1}, device());
  const ProbeHook hook([&](const Tensor& hidden, Weight& /*spare*/) { return scale_gradient(hidden, poison); });
  TestRun run(probe_config(device_name(), {"checkpoint.enable=true", "checkpoint.interval=2", "training.steps=20",
                                           "checkpoint.keep_latest_k=2", "grad_scaler.max_consecutive_skips=6"}));
  run.steps(7);
  poison.fill_(NAN);
  EXPECT_TRUE(throws<Error>([&] { run.trainer->train(); }, {"still those of step 7", "checkpoint.load_step"}));
  EXPECT_EQ(CheckpointFolder(run.folder.path() / "checkpoint").steps(), (Shape{4, 6, 8, 10, 12}));
}

TEST_P(Scaler, ADivergedRunSavesItsGoodStepsOnceAndNeverCountsAsFinished) {
  const Tensor poison = at::ones({1}, device());
  const ProbeHook hook([&](const Tensor& hidden, Weight& /*spare*/) { return scale_gradient(hidden, poison); });
  for (const int steps : {6, 20}) {
    const TempDir dir;
    const Config config =
        probe_config(device_name(), {"checkpoint.enable=true", "checkpoint.folder=" + dir.path().string(),
                                     str("training.steps=", steps), "checkpoint.last_save_model_only=true",
                                     "grad_scaler.max_consecutive_skips=2"});
    for (const int good_steps : {4, 0, 0}) {
      TestRun run(config);
      poison.fill_(1);
      run.steps(good_steps);
      poison.fill_(NAN);
      EXPECT_TRUE(throws<Error>([&] { run.trainer->train(); }, {"still those of step 4"}));
      // A GPU has queued one more step by then.
      EXPECT_EQ(CheckpointFolder(dir.path()).steps(), Shape{on_gpu() && steps > 6 ? 7 : 6});
    }
  }
}

/// The learning rate, weight decay, bias correction, loss scale and count of valid tokens all change as it runs.
std::unique_ptr<TestRun> eventful_run(const Config& config) {
  auto run = std::make_unique<TestRun>(
      config, TrainerParts{.data = masked_source(67, [](int64_t sample) { return 1 + sample * 5 % 11; })});
  run->steps(8).trainer->scaler().scale().fill_(0x1p40F);  // Overflows fp16 until two backoffs have passed.
  run->steps(12);
  return run;
}

TEST(GraphGpu, TwentyReplaysMatchTwentyEagerSteps) {
  REQUIRE_GPU();
  const Strings base{"debug.deterministic=true",
                     "training.mixed_precision_param=float16",
                     "training.global_batch_size=8",
                     "grad_scaler.init_scale=64",
                     "grad_scaler.growth_interval=5",
                     "grad_scaler.backoff_factor=1e-5",
                     "lr_scheduler.weight_decay_type=cosine"};
  const auto eager = eventful_run(tiny_config("cuda", base + Strings{"compile.cuda_graph=false"}));
  const auto graphed = eventful_run(tiny_config("cuda", base));
  EXPECT_FALSE(eager->trainer->is_captured());
  EXPECT_TRUE(graphed->trainer->is_captured());
  EXPECT_EQ(graphed->metrics.back().skipped, 2);
  EXPECT_EQ(graphed->optimizer_state().at("output.weight/step").item<int>(), 18);
  EXPECT_TRUE(all_close(graphed->weights(), eager->weights(), 0));
  EXPECT_TRUE(all_close(graphed->optimizer_state(), eager->optimizer_state(), 0));
  for (int step = 0; step < 20; ++step) {
    EXPECT_EQ(graphed->metrics[step].loss, eager->metrics[step].loss) << step;
    EXPECT_EQ(graphed->metrics[step].loss_scale, eager->metrics[step].loss_scale) << step;
  }
}

TEST(GraphGpu, AHostReadIsNamedBeforeCapture) {
  REQUIRE_GPU();
  const ProbeHook hook(
      [](const Tensor& hidden, Weight& /*spare*/) { return hidden / hidden.abs().max().item<float>(); });
  EXPECT_TRUE(throws([] { TestRun(probe_config("cuda", {"compile.cuda_graph=true"})).steps(1); },
                     {"the model probe", "item()"}));
  TestRun run(probe_config("cuda"));
  EXPECT_FALSE(run.steps(3).trainer->is_captured());
  EXPECT_TRUE(mentions(run.log->text, {"the model probe", "uncaptured"}));
}

TEST(GraphGpu, AnotherThreadMayPinMemoryDuringCapture) {
  REQUIRE_GPU();
  const Named expected = TestRun(probe_config("cuda", {"compile.cuda_graph=false"})).steps(5).weights();
  int64_t size = 1 << 20;
  const ProbeHook hook([&](const Tensor& hidden, Weight& /*spare*/) {
    std::thread([&] {
      at::empty({size *= 4}, at::TensorOptions().pinned_memory(true));
    }).join();  // Too large to be cached.
    return hidden;
  });
  TestRun run(probe_config("cuda"));
  EXPECT_TRUE(all_close(run.steps(5).weights(), expected, 0));
  EXPECT_TRUE(run.trainer->is_captured());
}

TEST(Graph, CannotBeDemandedOnTheCpu) {
  EXPECT_TRUE(throws([] { TestRun(tiny_config("cpu", {"compile.cuda_graph=true"})); }, {"compile.cuda_graph", "CPU"}));
}

}  // namespace
}  // namespace rhea::test
