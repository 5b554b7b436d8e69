// What changes during a run: rules' options, groups' rates and the batch size. And the data's own seed.
#include "optimizers/rules.h"
#include "support/process.h"

namespace rhea::test {
namespace {

ON_EACH_DEVICE(Ramps);

/// Takes one step at a time in a new trainer, with the constant options that `of_step` gives.
Named by_resuming(const std::string& device, int steps, const std::function<Strings(int step)>& of_step) {
  const TempDir folder;
  Named weights;
  for (int step = 1; step <= steps; ++step) {
    TestRun run(tiny_config(
        device, of_step(step) + Strings{"checkpoint.enable=true", "checkpoint.folder=" + folder.path().string()}));
    weights = run.steps(1).weights();
    run.trainer->finish();
  }
  return weights;
}

TEST_P(Ramps, AnOptionHasItsRampsValueInEachStep) {
  const std::array values{0.25, 0.25, 0.5, 0.75, 0.75};
  for (const auto& [rule, option] : {std::pair{"adamw", "beta1"},
                                     {"ademamix", "beta3"},
                                     {"muon", "mu"},
                                     {"muon", "companion.beta2"},
                                     {"normuon", "muon_beta2"},
                                     {"dion2", "ef_decay"},
                                     {"scion", "momentum"},
                                     {"soap", "shampoo_beta"},
                                     {"soap", "beta2"}}) {
    SCOPED_TRACE(str(rule, " ", option));
    const Strings settings{str("optimizer.name=", rule), "debug.deterministic=true"};
    const std::string key = str("optimizer.", option, "=");
    TestRun run(tiny_config(device_name(), settings + Strings{key + "[[2, 0.25], [4, 0.75]]"}));
    EXPECT_TRUE(all_close(
        run.steps(5).weights(),
        by_resuming(device_name(), 5, [&](int step) { return settings + Strings{str(key, values.at(step - 1))}; }), 0));
    EXPECT_EQ(run.trainer->is_captured(), on_gpu());
    const std::string& resolved = run.trainer->options().resolved;
    EXPECT_EQ(Options(Config::from_yaml(resolved)).resolved, resolved);
  }
}

TEST_P(Ramps, AGroupHasItsOwnScheduleAndScale) {
  // Without a gradient, only the decay moves the weights.
  TestRun run(
      tiny_config(device_name(), {"optimizer.lr=0.3", "optimizer.weight_decay=1", "optimizer.groups.0.roles=head",
                                  "optimizer.groups.0.lr_scale=0.5", "optimizer.groups.1.roles=vector",
                                  "optimizer.groups.1.lr_scheduler.warmup_steps=0",
                                  "optimizer.groups.1.lr_scheduler.weight_decay_type=linear"}),
      {.data = masked_source(67, [](int64_t /*sample*/) { return 0; })});
  Named expected = run.weights();
  for (auto& [name, weight] : expected) {
    weight *= name == "output.weight" ? (1 - 0.05) * (1 - 0.1) * (1 - 0.15)
              : weight.dim() == 1     ? (1 - 0.3) * (1 - 0.3 * 0.95 * 0.95) * (1 - 0.3 * 0.9 * 0.9)
                                      : (1 - 0.1) * (1 - 0.2) * (1 - 0.3);
  }
  EXPECT_TRUE(all_close(run.steps(3).weights(), expected, 1e-6));
  const std::string& resolved = run.trainer->options().resolved;
  EXPECT_EQ(Options(Config::from_yaml(resolved)).resolved, resolved);
  EXPECT_EQ(Options(Config::from_yaml(resolved)).optimizer.groups[0].step.lr, 0.15);
}

TEST(Overrides, ReachIntoLists) {
  const std::string yaml = "optimizer: {groups: [{roles: head, lr: 1}, {roles: [vector, router], lr: 2}]}";
  const Options options(Config::from_yaml(yaml)
                            .set("optimizer.groups.1.lr", "3")
                            .set("optimizer.groups.1.roles.1", "embedding")
                            .set("optimizer.groups.2.pattern", "wq"));
  const std::vector<GroupOptions>& groups = options.optimizer.groups;
  ASSERT_EQ(groups.size(), 4);
  EXPECT_EQ(groups[0].step.lr, 1);
  EXPECT_EQ(groups[1].step.lr, 3);
  EXPECT_EQ(groups[1].roles, (std::vector{Role::kVector, Role::kEmbedding}));
  EXPECT_TRUE(groups[2].selects("wq", Role::kMatrix));
  const Strings arguments{"--optimizer.groups=[{roles: head}]", "--optimizer.groups.0.lr", "4"};
  EXPECT_EQ(Options(Config::from_arguments(arguments)).optimizer.groups[0].step.lr, 4);
  EXPECT_TRUE(throws([&] { Config::from_yaml(yaml).set("optimizer.groups.3.lr", "1"); }, {"has 2 items"}));
  EXPECT_TRUE(throws([&] { Config::from_yaml(yaml).set("optimizer.groups.lr", "1"); }, {"groups.0.lr"}));
}

TEST(RampOptions, MistakesAreRefused) {
  const auto refuses = [](const Strings& overrides, const Strings& parts) {
    return throws([&] { make_plan(Options(tiny_config("cpu", overrides)), 2, at::kFloat, false); }, parts);
  };
  EXPECT_TRUE(refuses({"optimizer.beta1=[[1, 0.5], [9, 1.5]]"}, {"beta1", "below 1"}));
  EXPECT_TRUE(refuses({"optimizer.beta1=[[9, 0.5], [9, 0.6]]"}, {"beta1", "rising steps"}));
  EXPECT_TRUE(refuses({"optimizer.beta1=[[1, 0.5, 3]]"}, {"[[step, value], ...]"}));
  EXPECT_TRUE(refuses({"optimizer.lr=[[1, 0.5]]"}, {"optimizer.lr cannot follow a ramp"}));
  EXPECT_TRUE(refuses({"optimizer.name=dion2", "optimizer.fraction=[[1, 0.5]]"}, {"fraction cannot follow a ramp"}));
  EXPECT_TRUE(refuses({"optimizer.name=muon", "optimizer.companion.lr_scheduler.warmup=1"},
                      {"optimizer.companion.lr_scheduler.warmup", "warmup_steps"}));
  const std::string full = "training.global_batch_size=16";
  EXPECT_TRUE(refuses({full, "training.batch_size_ramp=[[5, 4]]"}, {"batch_size_ramp", "4 x 2"}));
  EXPECT_TRUE(refuses({full, "training.batch_size_ramp=[[5, 24]]"}, {"at most the 16"}));
  EXPECT_TRUE(refuses({full, "training.batch_size_ramp=[[5, 16], [9, 8]]"}, {"must not fall"}));
  EXPECT_TRUE(refuses({full, "training.batch_size_ramp=[[5, 1]]", "training.local_batch_size=1",
                       "parallelism.pipeline_parallel_degree=2"},
                      {"at least 2 micro-batches", "batch_size_ramp"}));
}

const Strings kRampedBatch{"training.local_batch_size=2", "training.global_batch_size=12",
                           "training.batch_size_ramp=[[1, 4], [4, 8]]", "optimizer.eps=1e-6"};

TEST_P(Ramps, TheBatchGrowsAsIfEachSizeWereARunOfItsOwn) {
  TestRun run(tiny_config(device_name(), kRampedBatch + Strings{"debug.deterministic=true"}));
  const Named expected = by_resuming(device_name(), 7, [](int step) {
    return kRampedBatch + Strings{"debug.deterministic=true", "training.batch_size_ramp=[]",
                                  str("training.global_batch_size=", step == 1   ? 4
                                                                     : step <= 4 ? 8
                                                                                 : 12)};
  });
  EXPECT_TRUE(all_close(run.steps(7).weights(), expected, 0));
  EXPECT_EQ(run.metrics.back().tokens, (4 + 3 * 8 + 3 * 12) * 12);
  EXPECT_NEAR(run.metrics[2].tokens_per_s * run.metrics[2].step_ms / 1000, 8 * 12, 1e-6);
  EXPECT_EQ(run.trainer->is_captured(), on_gpu());
  const auto ramped = [](int /*step*/) { return kRampedBatch + Strings{"debug.deterministic=true"}; };
  EXPECT_TRUE(all_close(by_resuming(device_name(), 7, ramped), expected, 0));
}

TEST_P(Ramps, TheBatchGrowsAlikeOnAnyMesh) {
  on_ranks(2, [&](const WorldPtr& world) {
    TestRun alone(tiny_config(device_name(), kRampedBatch));
    const Named start = alone.weights();
    const Named expected = difference(alone.steps(7).weights(), start);
    for (const Strings& mesh : {Strings{"parallelism.fsdp_keep_between_passes=weights_and_gradients"},
                                {"training.memory_limit_gib=20"},
                                {"parallelism.pipeline_parallel_degree=2"}}) {
      TestRun run(tiny_config(device_name(), kRampedBatch + mesh), {.world = world});
      EXPECT_TRUE(all_close(difference(run.steps(7).weights(), start), expected, 1e-4)) << mesh[0];
      EXPECT_EQ(run.trainer->is_captured(), on_gpu());
      EXPECT_EQ(run.log->text.find("once a step from now on") != std::string::npos, mesh[0].starts_with("training"));
    }
  });
}

TEST(DataSeed, DecidesTheOrderAndLeavesTheWeightsAlone) {
  const Strings text{"training.dataset=files", "model.vocab_size=256",
                     "training.dataset_path=" + (source_dir() / "LICENSE").string(), "training.dataset_format=text"};
  TestRun plain(tiny_config("cpu", text));
  TestRun reordered(tiny_config("cpu", text + Strings{"training.data_seed=5"}));
  TestRun reseeded(tiny_config("cpu", text + Strings{"training.data_seed=0", "debug.seed=5"}));
  EXPECT_TRUE(all_close(reordered.weights(), plain.weights(), 0));
  EXPECT_FALSE(all_close(reseeded.weights(), plain.weights(), 0.1));
  for (const Parameter* parameter : reseeded.trainer->model().parameters())
    parameter->master.assign(plain.weights().at(parameter->name));
  EXPECT_EQ(reseeded.steps(1).metrics[0].loss, plain.steps(1).metrics[0].loss);
  EXPECT_NE(reordered.steps(1).metrics[0].loss, plain.metrics[0].loss);
}

}  // namespace
}  // namespace rhea::test
