// What every rule and addition owes: the same run on any mesh, across a resume, and past a skipped step.
#include "optimizers/rules.h"
#include "rhea/framework/checkpoint/safetensors.h"
#include "rhea/framework/hugging_face/export.h"
#include "rhea/framework/inference/trained_model.h"
#include "support/process.h"

namespace rhea::test {
namespace {

const Strings kSmallExperts{"model.name=moe", "model.num_experts=4", "model.moe_inter_dim=24", "model.qk_norm=false"};

void expect_same_logs(const StepMetrics& actual, const StepMetrics& expected) {
  for (const auto values : {&StepMetrics::from_model, &StepMetrics::extra}) {
    ASSERT_EQ((actual.*values).size(), (expected.*values).size());
    for (size_t i = 0; const auto& [name, value] : expected.*values)
      EXPECT_NEAR((actual.*values)[i++].second, value, 2e-3 * std::abs(value)) << name;
  }
}

/// Three steps on the first mesh, and two more on the second from a checkpoint, beside five in one process.
void check_open_rules(const std::string& device, int ranks, const Strings& model, const Strings& first,
                      const Strings& second) {
  on_ranks(ranks, [&](const WorldPtr& world) {
    for (int number = 0; const Strings& rule : open_rules()) {
      SCOPED_TRACE(join(rule));
      const Strings common = model + rule +
                             Strings{"training.global_batch_size=12",
                                     "training.local_batch_size=2",
                                     "metrics.log_norm_freq=5",
                                     "metrics.norms_to_log=frobenius_norm",
                                     "metrics.norm_parameters=1.attention.wq",
                                     "validation.enable=true",
                                     "validation.dataset=random",
                                     "validation.steps=1",
                                     "validation.freq=5"};
      const Strings saving{"checkpoint.enable=true", "checkpoint.folder=" + (shared_folder() / str(number++)).string()};
      TestRun alone(tiny_config(device, common));
      const Named start = alone.weights();
      {
        TestRun run(tiny_config(device, common + saving + first), {.world = world});
        EXPECT_TRUE(
            all_close(difference(run.steps(3).weights(), start), difference(alone.steps(3).weights(), start), 1e-3));
        EXPECT_EQ(run.trainer->is_captured(), device == "cuda");
        expect_same_logs(run.metrics.back(), alone.metrics.back());
        run.trainer->finish();
      }
      TestRun run(tiny_config(device, common + saving + second), {.world = world});
      ASSERT_EQ(run.trainer->steps_taken(), 3);
      EXPECT_TRUE(
          all_close(difference(run.steps(2).weights(), start), difference(alone.steps(2).weights(), start), 1e-3));
      EXPECT_TRUE(
          all_close(difference(evaluated_weights(run), start), difference(evaluated_weights(alone), start), 1e-3));
      EXPECT_TRUE(all_close(run.optimizer_state(), alone.optimizer_state(), 1e-3));
      expect_same_logs(run.metrics.back(), alone.metrics.back());
    }
  });
}

ON_EACH_DEVICE(OpenRuleMesh);

TEST_P(OpenRuleMesh, Shard3ThenReplicate3) {
  check_open_rules(device_name(), 3, {}, {}, {"parallelism.data_parallel_replicate_degree=3"});
}

TEST_P(OpenRuleMesh, Shard2Tp2ThenReplicate2Tp2) {
  const Strings tp{"parallelism.tensor_parallel_degree=2"};
  check_open_rules(device_name(), 4, {"model.qkv_bias=false"}, tp,
                   tp + Strings{"parallelism.data_parallel_replicate_degree=2"});
}

TEST_P(OpenRuleMesh, Ep2ThenReplicate2) {
  check_open_rules(device_name(), 2, kSmallExperts, {"parallelism.expert_parallel_degree=2"},
                   {"parallelism.data_parallel_replicate_degree=2"});
}

TEST_P(OpenRuleMesh, Pipeline2ThenContext2) {
  check_open_rules(device_name(), 2, {"model.tie_embeddings=true"},
                   {"parallelism.pipeline_parallel_degree=2", "activation_checkpoint.mode=full"},
                   {"parallelism.context_parallel_degree=2"});
}

TEST(WholeState, LivesOnceOnRanksThatTakeTurnsAndIsWhatThePlanSays) {
  on_ranks(4, [](const WorldPtr& world) {
    const Strings soap{"optimizer.name=soap", "model.n_layers=4"};
    const Config config = tiny_config("cpu", soap + Degrees{2, 2, 1}.overrides(4, 1));
    const TestRun run(config, {.world = world});
    const Tensor bytes = at::zeros({4, 2}, at::kDouble);  // On each rank: of SOAP's factors, and of all state.
    int64_t whole = 0;
    for (const StateTensor& state : run.trainer->optimizer().state()) {
      const bool is_factor = state.name.ends_with("_factor");
      whole += is_factor ? 4 * state.value.layout().global_numel() : 0;
      bytes[world->launch().rank].slice(0, is_factor ? 0 : 1).add_(static_cast<double>(state.value.padded().nbytes()));
      if (state.name == "layers.1.attention.wk.weight/left_basis") {
        EXPECT_TRUE(at::equal(state.value.gather(), at::eye(32)));
      }
    }
    run.trainer->dims().world.all_reduce(bytes);
    EXPECT_EQ(bytes.select(1, 0).sum().item<int64_t>(), whole);
    EXPECT_LT(bytes.select(1, 0).max().item<double>(), 1.1 * static_cast<double>(whole) / 4);
    const Plan plan = make_plan(Options(config), 4, at::kFloat);
    EXPECT_EQ(plan.obstacle, "");
    EXPECT_EQ(plan.optimizer_bytes, bytes.select(1, 1).max().item<double>());
  });
}

TEST(WholeState, EveryBuiltInRuleRunsWithoutData) {
  for (const char* name : {"muon", "normuon", "dion2", "dion3", "scion", "soap", "kl_soap", "kl_shampoo"}) {
    for (const int ranks : {1, 8}) {
      const Options options(tiny_config("cpu", kSmallExperts + Strings{str("optimizer.name=", name)}));
      EXPECT_EQ(make_plan(options, ranks, at::kBFloat16).obstacle, "") << name;
    }
  }
}

ON_EACH_DEVICE(OpenRules);

// A refresh falls due by the updates, so a run with skipped steps is the run without them.
TEST_P(OpenRules, ASkippedStepLeavesNoTrace) {
  const Tensor one = at::ones({1}, device());
  for (const Strings& rule : open_rules()) {
    SCOPED_TRACE(join(rule));
    const Config config = tiny_config(device_name(), rule + Strings{"training.mixed_precision_param=bfloat16"});
    const TestRun plain(config);
    const TestRun skipping(config);
    for (int step = 1; step <= 5; ++step) {
      for (Parameter* parameter : skipping.trainer->model().parameters()) {
        parameter->grad.local().fill_(NAN);
        parameter->has_grad = true;
      }
      Optimizer& optimizer = skipping.trainer->optimizer();
      optimizer.before_step(step);
      optimizer.step({NAN * one, one, one, one, 0 * one, step * one});
      optimizer.after_step();
      for (const TestRun* run : {&plain, &skipping}) injected_step(*run, step);
    }
    EXPECT_TRUE(all_close(skipping.weights(), plain.weights(), 0));
    EXPECT_TRUE(all_close(evaluated_weights(skipping), evaluated_weights(plain), 0));
    EXPECT_TRUE(all_close(skipping.optimizer_state(), plain.optimizer_state(), 0));
    EXPECT_TRUE(computes_with_rounded_masters(plain));
  }
}

TEST(OpenRulesGpu, ReplaysMatchEagerSteps) {
  REQUIRE_GPU();
  for (const Strings& rule : open_rules()) {
    const Strings settings = rule + Strings{"model.dim=256", "model.head_dim=64", "model.ffn_dim=392",
                                            "training.mixed_precision_param=bfloat16", "debug.deterministic=true"};
    TestRun graphed(tiny_config("cuda", settings + Strings{"compile.cuda_graph=true"}));
    TestRun eager(tiny_config("cuda", settings + Strings{"compile.cuda_graph=false"}));
    EXPECT_TRUE(all_close(graphed.steps(6).weights(), eager.steps(6).weights(), 0)) << join(rule);
    EXPECT_TRUE(all_close(evaluated_weights(graphed), evaluated_weights(eager), 0)) << join(rule);
  }
}

TEST_P(OpenRules, ARuleSeesEachMatrixsOwnWeightsAndName) {
  const TestRun run(
      tiny_config(device_name(), {"optimizer.name=test_lamb", "optimizer.lr=0.1", "optimizer.weight_decay=0"}));
  const Named start = run.weights();
  injected_step(run, 1);
  Named expected = start;
  Named means;
  for (const Parameter* parameter : run.trainer->model().parameters()) {
    const Tensor& first = start.at(parameter->name);
    const Tensor g = injected_gradient(*parameter, 1);
    const Tensor u = g / (g.abs() + 1e-5);
    const double lr = parameter->name.ends_with("wv.weight") ? 0 : 0.1;
    expected[parameter->name] = (first - lr * first.norm() / u.norm() * u).clamp(-1.5, 1.5);
    means[parameter->name] = (first + expected[parameter->name]) / 2;
  }
  EXPECT_TRUE(all_close(run.weights(), expected, 1e-6));
  EXPECT_TRUE(all_close(evaluated_weights(run), means, 1e-6));
}

TEST_P(OpenRules, TotalsAreSumsOverAllParameters) {
  const TestRun run(tiny_config(device_name(), {"optimizer.name=test_growing"}));
  const Named start = run.weights();
  injected_step(run, 1);
  const Named moved = run.weights();
  injected_step(run, 2);
  double progress = 0;
  double size = 0;
  for (const Parameter* p : run.trainer->model().parameters()) {
    progress += (injected_gradient(*p, 2) * (start.at(p->name) - moved.at(p->name))).sum().item<double>();
    size += (injected_gradient(*p, 1) + injected_gradient(*p, 2)).abs().sum().item<double>();
  }
  EXPECT_NEAR(run.optimizer_state().at("tok_embeddings.weight/group/d").item<double>() * size / std::abs(progress), 1,
              1e-4);
}

TEST_P(OpenRules, ValidationSamplingAndExportSeeTheEvaluatedWeightsAndTrainingDoesNot) {
  for (const Strings& rule : {Strings{"optimizer.name=schedule_free", "training.mixed_precision_param=float32"},
                              {"optimizer.ema.horizon=4", "training.mixed_precision_param=bfloat16"}}) {
    SCOPED_TRACE(join(rule));
    const Strings settings = rule + Strings{"optimizer.lr=0.03", "training.steps=6", "debug.deterministic=true"};
    const Strings validating{"validation.enable=true", "validation.dataset=random", "validation.steps=1"};
    TestRun run(
        tiny_config(device_name(), settings + validating +
                                       Strings{"validation.freq=2", "checkpoint.enable=true", "checkpoint.interval=3",
                                               "checkpoint.async_mode=async", "checkpoint.last_save_in_hf=true"}));
    run.trainer->train();
    EXPECT_TRUE(all_close(run.weights(), TestRun(tiny_config(device_name(), settings)).steps(6).weights(), 0));
    const Named evaluated = evaluated_weights(run);
    EXPECT_FALSE(all_close(evaluated, run.weights(), 1e-2));

    // A plain run that is given those weights, and moves none.
    TestRun plain(
        tiny_config(device_name(), validating + Strings{rule[1], "optimizer.lr=0", "training.steps=1",
                                                        "checkpoint.enable=true", "debug.deterministic=true"}));
    for (const Parameter* parameter : plain.trainer->model().parameters()) {
      parameter->master.assign(evaluated.at(parameter->name));
      parameter->refresh();
    }
    plain.trainer->train();
    EXPECT_EQ(run.metrics.back().extra, plain.metrics.back().extra);
    const Shape ids{1, 2, 3};
    EXPECT_TRUE(at::equal(TrainedModel(run.trainer->options()).logits(ids),
                          TrainedModel(plain.trainer->options()).logits(ids)));
    EXPECT_TRUE(at::equal(SafetensorsReader(run.folder.path() / "hf/model.safetensors").read("lm_head.weight"),
                          evaluated.at("output.weight")));
    CheckpointReader saved(run.folder.path() / "checkpoint/step-6");
    export_hf(saved, run.folder.path() / "raw", {.takes_evaluated = false});
    EXPECT_TRUE(at::equal(SafetensorsReader(run.folder.path() / "raw/model.safetensors").read("lm_head.weight"),
                          run.weights().at("output.weight")));
  }
}

TEST(OpenRuleOptions, WhatDoesNotGoTogetherIsRefusedByName) {
  const auto refuses = [](const Strings& overrides, const Strings& parts) {
    return throws([&] { TestRun(tiny_config("cpu", overrides)).steps(1); }, parts);
  };
  EXPECT_TRUE(refuses({"optimizer.name=schedule_free", "optimizer.hyperball=true"}, {"hyperball", "new weights"}));
  EXPECT_TRUE(refuses({"optimizer.name=schedule_free", "optimizer.cautious_wd=true"}, {"cautious_wd"}));
  EXPECT_TRUE(refuses({"optimizer.name=test_lamb", "optimizer.hyperball=true"}, {"hyperball", "sets the weights"}));
  EXPECT_TRUE(refuses({"optimizer.name=soap", "optimizer.groups=[{roles: vector, name: soap}]"}, {"is a vector"}));
  EXPECT_TRUE(refuses({"optimizer.qk_clip.threshold=100", "model.qk_norm=true"}, {"qk_clip", "QK norm"}));
  EXPECT_TRUE(refuses({"optimizer.qk_clip.threshold=100", "optimizer.name=schedule_free"}, {"qk_clip", "wq.weight"}));
  EXPECT_TRUE(refuses({"optimizer.name=muon", "optimizer.companion.hyperball=true"}, {"only for the roles"}));
  EXPECT_TRUE(refuses({"optimizer.ema.start_step=5"}, {"needs optimizer.ema.horizon"}));
  EXPECT_TRUE(throws([] { TestRun(probe_config("cpu", {"optimizer.qk_clip.threshold=100"})); }, {"ScoreWatch"}));
  EXPECT_TRUE(
      throws([] { TestRun(config_for("model: {name: modded_nanogpt, dim: 32}", "cpu", {"optimizer.hyperball=true"})); },
             {"layers.0.attention.wo.weight starts at zero"}));
  EXPECT_TRUE(
      throws([] { TestRun(config_for("model: {name: olmo2, n_layers: 1}", "cpu", {"optimizer.qk_clip.threshold=1"})); },
             {"qk_clip", "changes the heads"}));
}

}  // namespace
}  // namespace rhea::test
