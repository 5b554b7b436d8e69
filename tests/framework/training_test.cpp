#include "support/training.h"
#include "support/process.h"

namespace rhea::test {
namespace {

TEST(Schedule, WarmsUpHoldsAndDecays) {
  LrSchedule schedule{.warmup_steps = 4, .decay_ratio = 0.4, .min_lr_factor = 0.2};
  const std::vector<double> expected{0.25, 0.5, 0.75, 1, 1, 1, 1, 0.8, 0.6, 0.4};
  for (int step = 1; step <= 10; ++step) EXPECT_NEAR(schedule.at(step, 10).lr, expected[step - 1], 1e-12) << step;
  schedule.decay_type = LrSchedule::Curve::kSqrt;
  EXPECT_NEAR(schedule.at(8, 10).lr, 0.6, 1e-12);
  schedule.decay_type = LrSchedule::Curve::kCosine;
  EXPECT_NEAR(schedule.at(8, 10).lr, 0.2 + 0.4 * (1 + std::sqrt(0.5)), 1e-12);
  EXPECT_EQ((LrSchedule{.warmup_steps = 0, .decay_ratio = 0}.at(10, 10).lr), 1);
  EXPECT_EQ((LrSchedule{.warmup_steps = 0, .total_steps = 4}.at(3, 100).lr), 0.5);
  EXPECT_EQ((LrSchedule{.weight_decay_type = LrSchedule::Curve::kLinear}.at(6, 10).weight_decay), 0.5);
}

ON_EACH_DEVICE(Training);

TEST_P(Training, StepsAreClippedScheduledAdamW) {
  TestRun run(tiny_config(device_name(), {"training.max_norm=0.5", "optimizer.eps=1e-4", "optimizer.weight_decay=2",
                                          "lr_scheduler.weight_decay_type=linear"}));
  Named mean;
  Named square;
  for (int step = 1; step <= 5; ++step) {
    const Named before = run.weights();
    const StepMetrics metrics = run.steps(1).metrics.back();
    ASSERT_GT(metrics.grad_norm, 0.5);
    const double lr = 3e-3 * (step <= 3 ? step / 3.0 : 1 - (step - 4) / 17.0);
    EXPECT_NEAR(metrics.lr, lr, 1e-12);
    Named expected;
    for (const auto& [name, raw] : run.gradients()) {
      const Tensor grad = raw.to(at::kDouble) * 0.5 / metrics.grad_norm;
      mean[name] = 0.1 * grad + (step > 1 ? 0.9 * mean[name] : 0 * grad);
      square[name] = 0.05 * grad * grad + (step > 1 ? 0.95 * square[name] : 0 * grad);
      const Tensor direction =
          mean[name] / (1 - std::pow(0.9, step)) / ((square[name] / (1 - std::pow(0.95, step))).sqrt() + 1e-4);
      expected[name] = -lr * (direction + 2 * (1 - (step - 1) / 20.0) * before.at(name));
    }
    EXPECT_TRUE(all_close(difference(run.weights(), before), expected, 1e-4)) << "step " << step;
  }
}

TEST_P(Training, TheComputeCopyIsTheRoundedMaster) {
  for (const std::string dtype : {"bfloat16", "float16"}) {
    TestRun run(tiny_config(device_name(), {"training.mixed_precision_param=" + dtype, "grad_scaler.init_scale=64"}));
    EXPECT_EQ(run.steps(3).metrics.back().skipped, 0);
    EXPECT_TRUE(computes_with_rounded_masters(run));
  }
}

TEST_P(Training, AccumulationChangesNothing) {
  TestRun whole(tiny_config(device_name(), {"training.local_batch_size=8"}));
  TestRun parts(tiny_config(device_name(), {"training.local_batch_size=2", "training.global_batch_size=8"}));
  EXPECT_TRUE(all_close(parts.steps(3).gradients(), whole.steps(3).gradients(), 1e-4));
  EXPECT_NEAR(parts.metrics.back().grad_norm / whole.metrics.back().grad_norm, 1, 1e-5);
  EXPECT_NEAR(parts.metrics.back().loss, whole.metrics.back().loss, 1e-5);
}

TEST_P(Training, RecomputationChangesNothing) {
  for (const auto& make : {tiny_config, probe_config}) {
    const Strings base{"debug.deterministic=true", "training.mixed_precision_param=bfloat16"};
    const Named expected = TestRun(make(device_name(), base)).steps(3).weights();
    for (const Strings& mode :
         {Strings{"activation_checkpoint.mode=full"},
          {"activation_checkpoint.mode=selective"},
          {"activation_checkpoint.mode=selective", "activation_checkpoint.selective_ac_option=op"}}) {
      EXPECT_TRUE(all_close(TestRun(make(device_name(), base + mode)).steps(3).weights(), expected, 0)) << join(mode);
    }
  }
}

TEST_P(Training, RecomputationDrawsTheSameRandomNumbers) {
  const auto weights = [&](const Strings& overrides) {
    TestRun run(
        probe_config(device_name(), Strings{"debug.deterministic=true", "training.global_batch_size=8"} + overrides));
    EXPECT_EQ(run.steps(3).trainer->is_captured(), on_gpu());
    return run.weights();
  };
  const Named expected = weights({"model.dropout=0.5"});
  EXPECT_TRUE(all_close(weights({"model.dropout=0.5", "activation_checkpoint.mode=full"}), expected, 0));
  EXPECT_FALSE(all_close(weights({}), expected, 1e-3));
}

TEST_P(Training, AStepWithNoValidTokenAddsZeroAndNotNan) {
  TestRun run(tiny_config(device_name()), {.data = masked_source(67, [](int64_t /*sample*/) { return 0; })});
  const StepMetrics metrics = run.steps(1).metrics.back();
  EXPECT_EQ(metrics.loss, 0);
  EXPECT_EQ(metrics.grad_norm, 0);
  EXPECT_EQ(metrics.skipped, 0);
}

TEST_P(Training, AParameterIsLeftAloneUntilItGetsAGradient) {
  int calls = 0;
  const ProbeHook hook(
      [&](const Tensor& hidden, Weight& spare) { return ++calls == 1 ? hidden : hidden * spare.tensor(); });
  TestRun run(probe_config(device_name()));
  EXPECT_TRUE(at::equal(run.steps(1).weights().at("spare"), at::ones({18})));
  EXPECT_TRUE((run.steps(3).weights().at("spare") != 1).all().item<bool>());
  EXPECT_EQ(run.optimizer_state().at("spare/step").item<int>(), 3);
  EXPECT_EQ(run.optimizer_state().at("output.weight/step").item<int>(), 4);
  EXPECT_EQ(run.trainer->is_captured(), on_gpu());
}

TEST_P(Training, LearnsAPattern) {
  const TempDir dir;
  const std::string text = dir.write("text", join(Strings(200, "0123456789"), " "));
  TestRun run(tiny_config(device_name(), {"training.dataset=files", "training.dataset_path=" + text,
                                          "training.steps=60", "optimizer.lr=1e-2", "metrics.log_freq=25"}));
  run.trainer->train();
  ASSERT_EQ(run.metrics.size(), 4);  // Steps 1, 25, 50 and 60.
  EXPECT_GT(run.metrics.front().loss, 3);
  EXPECT_LT(run.metrics.back().loss, 0.1);
  EXPECT_EQ(run.metrics.back().tokens, 60 * 4 * 12);
  EXPECT_TRUE(mentions(run.log->text, {"step 46 starts to repeat the data"}));
}

TEST_P(Training, RunningOutOfMemorySaysWhatToReduce) {
  const auto train = [&](const Strings& sizes) { TestRun(tiny_config(device_name(), sizes)).steps(1); };
  EXPECT_TRUE(throws<Error>(
      [&] {
        train({"model.ffn_dim=16e6", "training.seq_len=8", "training.local_batch_size=8192", "model.dim=2",
               "model.n_layers=1"});
      },
      {"out of memory", "--training.local_batch_size=", "--training.global_batch_size=8192"}));
  EXPECT_TRUE(
      throws<Error>([&] { train({"model.ffn_dim=16e6", "model.dim=16384"}); }, {"out of memory", "more ranks"}));
}

TEST(DataSource, ACustomSourceCannotPassAnIdOutsideTheVocabulary) {
  TestRun run(tiny_config("cpu"), {.data = masked_source(5000, [](int64_t /*sample*/) { return 12; })});
  EXPECT_TRUE(throws([&] { run.steps(1); }, {"sample 0", "vocab_size 67"}));
}

}  // namespace
}  // namespace rhea::test
