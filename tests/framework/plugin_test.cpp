#include "rhea/framework/base/plugin.h"

#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

std::string plugin(const std::string& name) { return build_dir() / (name + ".so"); }

/// The example model under an example optimizer.
Config example(const std::string& device, const std::string& rule, const Strings& overrides) {
  Config config = config_for("model: {name: neox, dim: 24, n_layers: 2, n_heads: 2, vocab_size: 67, cap: 0.2}", device,
                             overrides + Strings{"optimizer.name=" + rule, "compile.strict=true"});
  return config.set("job.plugins", str("[", plugin("model_plugin"), ", ", plugin("optimizer_plugin"), "]"));
}

std::map<std::string, double> norms_of(const TestRun& run) {
  return {run.metrics.back().extra.begin(), run.metrics.back().extra.end()};
}

ON_EACH_DEVICE(PluginMesh);

TEST_P(PluginMesh, ShardingTpTheGraphNormsAndResumingComeForFree) {
  on_ranks(4, [&](const WorldPtr& world) {
    for (const std::string rule : {"laprop", "sinkhorn", "shampoo"}) {
      const Strings tracked{"metrics.log_norm_freq=3", "metrics.norm_parameters=[0.norm.bias, 1.up.weight]"};
      const Strings saving =
          tracked + Strings{"checkpoint.enable=true", "checkpoint.folder=" + (shared_folder() / rule).string()};
      TestRun alone(
          example(device_name(), rule, tracked + Strings{"training.local_batch_size=8", "compile.backend=eager"}));
      for (const Degrees& degrees : {Degrees{1, 4, 1}, {1, 2, 2}}) {
        SCOPED_TRACE(str(rule, " with TP ", degrees.tp));
        TestRun run(example(device_name(), rule, saving + degrees.overrides(8, 2)), {.world = world});
        const Named before = alone.weights();
        EXPECT_TRUE(all_close(run.steps(3).gradients(), alone.steps(3).gradients(), 1e-3));
        EXPECT_TRUE(all_close(difference(run.weights(), before), difference(alone.weights(), before), 1e-2));
        EXPECT_EQ(run.trainer->is_captured(), on_gpu());
        for (const char* key :
             {"track_param_rms_to_rms/layers.0.norm.bias", "track_update_rms_to_rms/layers.1.up.weight"})
          EXPECT_NEAR(norms_of(run).at(key) / norms_of(alone).at(key), 1, 1e-3) << key;
        run.trainer->finish();
      }
    }
  });
}

ON_EACH_DEVICE(Plugins);

TEST_P(Plugins, GetLossScaling) {
  for (const std::string rule : {"laprop", "sinkhorn", "shampoo"}) {
    const Strings fp16{"training.mixed_precision_param=float16", "grad_scaler.init_scale=1e12",
                       "grad_scaler.backoff_factor=1e-3"};
    TestRun run(example(device_name(), rule, fp16));
    const Named start = run.weights();
    EXPECT_TRUE(all_close(run.steps(2).weights(), start, 0));
    EXPECT_EQ(run.metrics.back().skipped, 2);
    TestRun scaled(example(device_name(), rule, fp16 + Strings{"grad_scaler.init_scale=1024"}));
    EXPECT_TRUE(
        all_close(scaled.steps(1).gradients(), TestRun(example(device_name(), rule, {})).steps(1).gradients(), 2e-2));
    EXPECT_FALSE(all_close(run.steps(3).weights(), start, 1e-3));
  }
}

TEST(PluginLoading, ATorchModulesGradientIsThatOfTheLoss) {
  TestRun run(example("cpu", "laprop", {"optimizer.lr=0"}));
  const Tensor grad = run.steps(1).gradients().at("layers.0.norm.weight");
  const auto loss_at = [&](double distance) {
    TestRun moved(example("cpu", "laprop", {}));
    for (Parameter* parameter : moved.trainer->model().parameters()) {
      if (parameter->name == "layers.0.norm.weight") parameter->master.local().add_(grad / grad.norm(), distance);
    }
    return moved.steps(1).metrics[0].loss;
  };
  EXPECT_NEAR((loss_at(0.1) - loss_at(-0.1)) / 0.2 / grad.norm().item<double>(), 1, 1e-2);
}

TEST(PluginLoading, OptionsAreTypedPlannedAndSaved) {
  const Options options(example("cpu", "laprop", {"optimizer.beta1=0.25"}));
  EXPECT_TRUE(mentions(options.resolved, {"beta1: 0.25", "cap: 0.2"}));
  EXPECT_EQ(Options(Config::from_yaml(options.resolved)).resolved, options.resolved);
  EXPECT_TRUE(mentions(make_plan(options, 2, at::kBFloat16).to_string(), {"optimizer state"}));
  EXPECT_TRUE(
      throws([] { Options(example("cpu", "sinkhorn", {"optimizer.rounds=0"})); }, {"optimizer.rounds", "at least 1"}));
}

TEST(PluginCallbacks, HaveOptionsAndKeepTheirStateAcrossAResume) {
  const TempDir folder;
  // No weight moves, so only the first validation is a new best.
  const Strings settings{
      "optimizer.lr=0",     "validation.enable=true", "validation.dataset=random",
      "validation.steps=1", "validation.freq=1",      "job.callbacks=[{name: early_stopping, patience: 6}]"};
  const Strings saving{"checkpoint.enable=true", "checkpoint.folder=" + folder.path().string()};
  const TestRun unbroken(example("cpu", "adamw", settings));
  unbroken.trainer->train();
  EXPECT_LT(unbroken.trainer->steps_taken(), 12);
  TestRun(example("cpu", "adamw", settings + saving)).steps(4).trainer->finish();
  const TestRun resumed(example("cpu", "adamw", settings + saving));
  resumed.trainer->train();
  EXPECT_EQ(resumed.trainer->steps_taken(), unbroken.trainer->steps_taken());
  EXPECT_TRUE(mentions(resumed.trainer->options().resolved, {"patience: 6"}));

  const auto refuses = [](const std::string& list, const Strings& parts) {
    return throws([&] { Options(example("cpu", "adamw", {"job.callbacks=" + list})); }, parts);
  };
  EXPECT_TRUE(refuses("[{name: early_stoping}]", {"job.callbacks[0].name", "early_stopping"}));
  EXPECT_TRUE(refuses("[{patience: 1}]", {"needs a name"}));
  EXPECT_TRUE(refuses("[{name: early_stopping, patience: 0}]", {"patience", "at least 1"}));
}

TEST(PluginLoading, WhatCannotBeLoadedIsNamed) {
  const TempDir dir;
  std::string stale = read_file(plugin("optimizer_plugin"));
  for (size_t at = 0; (at = stale.find("rhea " RHEA_VERSION, at)) != std::string::npos;) stale[at + 5] = '9';
  EXPECT_TRUE(throws([] { load_plugin("/missing.so"); }, {"job.plugins", "/missing.so", "No such file"}));
  EXPECT_TRUE(throws([&] { load_plugin(dir.write("notes.so", "text")); }, {"notes.so", "not a shared library"}));
  EXPECT_TRUE(throws([&] { load_plugin(dir.write("stale.so", stale)); },
                     {"stale.so", "built against \"rhea 9", "Build it again"}));
  for (int time = 0; time < 2; ++time)
    EXPECT_TRUE(throws([] { load_plugin(plugin("clash")); }, {"clash.so", "\"Twin\" is already in use"}));
}

struct Descent {
  struct State {};
  void describe(Schema& s) { s.field("origin", origin, "Who has registered it"); }
  float direction(float grad, State& /*state*/) const { return grad; }
  int origin = 0;
};

TEST(PluginLoading, APluginTakesThePlaceOfABuiltInAndTheLogSaysSo) {
  const auto add = [](const std::string& name, Registrant registrant) {
    optimizer_registry().add(
        name,
        [registrant] {
          return registrant == Registrant::kUser ? std::make_unique<ElementwiseRuleOf<Descent>>()
                                                 : optimizer_registry().make("lion");
        },
        registrant);
  };
  add("built_in_first", Registrant::kBuiltIn);
  add("Built_In_First", Registrant::kUser);
  add("user_first", Registrant::kUser);  // A statically linked program may register before rhea does.
  add("user_first", Registrant::kBuiltIn);
  for (const std::string name : {"built_in_first", "user_first"}) {
    const TestRun run(tiny_config("cpu", {"optimizer.name=" + name, "optimizer.origin=1"}));
    EXPECT_TRUE(mentions(run.log->text, {"a plugin's optimizer \"" + name + "\" takes the place of the built-in one"}));
    EXPECT_TRUE(throws([&] { add(name, Registrant::kUser); }, {"already in use"}));
  }
  EXPECT_FALSE(model_registry().is_users("llama3") || optimizer_registry().is_users("adamw") ||
               compile_backends().is_users("eager"));
  EXPECT_TRUE(model_registry().is_users("probe"));
}

std::string check(const std::string& device, const Strings& overrides, int status) {
  const TempDir folder;
  Strings command = train_command(folder, device, 1000) + overrides;
  command[1] = "check";
  Process process(command);
  EXPECT_EQ(process.wait(), status) << process.output();
  return process.output();
}

Strings with_fault(const std::string& name) {
  return {"--job.plugins", plugin("faulty"), "--optimizer.name=faulty", "--optimizer.fault", name};
}

ON_EACH_DEVICE(CheckOnRanks);

TEST_P(CheckOnRanks, PassesTheExamples) {
  const std::string report = check(device_name(),
                                   {"--job.plugins", plugin("model_plugin"), plugin("optimizer_plugin"),
                                    "--model.name=neox", "--optimizer.name=sinkhorn"},
                                   0);
  EXPECT_TRUE(mentions(
      report, {"ok       sharded as on one rank (data", "ok       sharded as on one rank (tensor",
               on_gpu() ? "ok       captured" : "skipped  captured", "ok       resumed", "ok       pipelined",
               "ok       recomputed as kept (whole", "ok       recomputed as kept (sel", "ok       a document"}));
}

TEST(Check, CatchesARuleThatSeesOnlyItsShard) {
  EXPECT_TRUE(
      mentions(check("cpu", with_fault("shard_norm"), 1), {"FAILED   sharded", "differs by", "ok       resumed"}));
}

TEST(Check, AllowsForRoundedStateButNotForARunThatStandsStill) {
  EXPECT_TRUE(
      mentions(check("cpu", {"--optimizer.name=muon", "--optimizer.state_dtype=bfloat16"}, 0), {"ok       sharded"}));
  EXPECT_TRUE(mentions(check("cpu",
                             {"--optimizer.name=muon", "--optimizer.state_dtype=int8", "--optimizer.master_bits=24",
                              "--training.mixed_precision_param=bfloat16", "--training.gradient_dtype=bfloat16",
                              "--activation_checkpoint.mode=full", "--activation_checkpoint.offload_inputs"},
                             0),
                       {"ok       sharded"}));
  EXPECT_TRUE(mentions(check("cpu", {"--optimizer.lr=0", "--model.name=moe", "--model.moe_inter_dim=8"}, 1),
                       {"no weight changed"}));
}

TEST(Check, CatchesStateThatNoCheckpointHas) {
  EXPECT_TRUE(
      mentions(check("cpu", with_fault("hidden_state") + Strings{"--model.name=moe", "--model.moe_inter_dim=8"}, 1),
               {"FAILED   resumed as unbroken: model/"}));
}

TEST(Check, CatchesATensorThatIsHandedOnInAMemberAndAMetricOfAShard) {
  const TempDir folder;
  Process process({rhea_program(), "check", "--job.dump_folder", folder.path(), "--job.plugins", plugin("faulty"),
                   "--job.device=cpu", "--model.name=smuggler", "--training.dataset=random", "--training.seq_len=8"});
  EXPECT_EQ(process.wait(), 1);
  EXPECT_TRUE(mentions(process.output(), {"(tensor_parallel_degree 2): the logged norm of step 1 is"}));
  EXPECT_TRUE(mentions(process.output(), {"ok       sharded", "FAILED   pipelined", "layers.0 keeps a tensor",
                                          "FAILED   recomputed as kept (whole blocks): the block layers.1 reads"}));
}

TEST(Check, CatchesAStateThatLeaksIntoTheNextDocument) {
  for (const bool has_documents : {true, false}) {
    const TempDir folder;
    Process process({rhea_program(), "check", "--job.dump_folder", folder.path(), "--job.plugins", plugin("faulty"),
                     "--job.device=cpu", "--model.name=leaky", "--training.dataset=random", "--training.seq_len=8",
                     str("--training.document_separator=", has_documents ? "3" : "null")});
    EXPECT_EQ(process.wait(), has_documents ? 1 : 0) << process.output();
    EXPECT_TRUE(mentions(process.output(), {has_documents ? "FAILED   a document" : "skipped  a document",
                                            "ignores Batch::documents", "mixer needs whole ones"}));
  }
}

TEST(CheckOnRanksGpu, CatchesAValueThatTheGraphFreezes) {
  REQUIRE_GPU();
  EXPECT_TRUE(mentions(check("cuda", with_fault("host_counter") + Strings{"--model.n_kv_heads=1"}, 1),
                       {"FAILED   captured as eager", "differs by"}));
}

TEST(PluginsGpu, AHostReadIsTracedToTheRule) {
  REQUIRE_GPU();
  const Strings reading{"job.plugins=" + plugin("faulty"), "optimizer.name=faulty", "optimizer.fault=host_read",
                        "compile.cuda_graph=true"};
  EXPECT_TRUE(throws([&] { TestRun(tiny_config("cuda", reading)).steps(1); }, {"the optimizer faulty", "item()"}));
}

}  // namespace
}  // namespace rhea::test
