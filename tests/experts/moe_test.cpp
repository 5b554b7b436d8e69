#include "rhea/framework/nn/token_exchange.h"
#include "rhea/framework/plan/fit_to_memory.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/models/moe/options.h"
#include "support/formulas.h"
#include "support/process.h"

namespace rhea::test {
namespace {

const Strings kMoe{"model.name=moe",         "model.num_experts=4",          "model.top_k=2",
                   "model.moe_inter_dim=24", "model.balance_loss_coeff=0.3", "model.z_loss_coeff=0.1"};

Tensor mlp(const Tensor& x, const Tensor& gate, const Tensor& up, const Tensor& down) {
  return at::linear(at::silu(at::linear(x, gate)) * at::linear(x, up), down);
}

/// Loops over the experts, and adds the router's losses, as means over the tokens, to `extra_loss`.
Tensor plain_mixture(const Named& weights, const std::string& prefix, const MixtureOptions& o, const Tensor& bias,
                     const Tensor& x, Tensor& extra_loss) {
  const auto w = [&](const std::string& name) { return weights.at(prefix + name); };
  const RouterOptions& r = o.router;
  const Tensor logits = at::linear(x, w("router.gate.weight"));
  const Tensor scores = r.sigmoid ? logits.sigmoid() : logits.softmax(-1);
  const Tensor chosen = ((scores + bias).argsort(-1L, true).argsort(-1L, false) < r.top_k).to(at::kDouble);
  const Tensor gains =
      r.route_scale * scores * chosen / (r.route_norm ? (scores * chosen).sum(-1, true) : at::ones({1}));
  Tensor y = o.num_shared_experts > 0
                 ? mlp(x, w("shared_experts.w1.weight"), w("shared_experts.w3.weight"), w("shared_experts.w2.weight"))
                 : 0 * x;
  for (int64_t e = 0; e < r.num_experts; ++e)
    y = y + gains.narrow(-1, e, 1) * mlp(x, w("experts.w13")[2 * e], w("experts.w13")[2 * e + 1], w("experts.w2")[e]);
  const Tensor balance =
      (chosen.mean(1) / r.top_k * (scores / scores.sum(-1, true)).mean(1)).sum(1).mean() * r.num_experts;
  extra_loss = extra_loss + r.balance_loss_coeff * balance + r.z_loss_coeff * logits.logsumexp(-1).square().mean();
  return y;
}

void set_bias(const TestRun& run, const Tensor& bias) {
  for (const MixtureOfExperts* layer : modules_of<MixtureOfExperts>(run.trainer->model()))
    layer->router().bias().copy_(bias);
}

Tensor bias_of(const TestRun& run) {
  return modules_of<MixtureOfExperts>(run.trainer->model()).back()->router().bias().cpu().clone();
}

void check_against_formula(const Config& config, double tolerance) {
  const auto data = masked_source(67, [](int64_t /*sample*/) { return 12; });
  TestRun run(config, {.data = data});
  const auto options = Schema::read_known<moe::Options>(parse_yaml(run.trainer->options().resolved, "").at("model"));
  const Tensor bias = at::tensor({0.0F, 0.1F, -0.1F, 0.0F});
  set_bias(run, bias);
  const Named weights = formula::enlarge_weights(run);

  const Tensor batch =
      Loader(data, run.trainer->options().training.batch_plan({}), {}, 67, at::kCPU).load(0).flatten(1, 2);
  Tensor extra_loss = at::zeros({}, at::kDouble);
  const Tensor loss =
      formula::llama_loss(weights, options.transformer, batch[0], batch[1], [&](int64_t layer, const Tensor& x) {
        return options.is_dense(layer)
                   ? Tensor()
                   : plain_mixture(weights, str("layers.", layer, ".moe."), options.mixture, bias, x, extra_loss);
      });
  (loss + extra_loss).backward();
  Named expected;
  for (const auto& [name, weight] : weights) expected[name] = weight.grad();
  EXPECT_NEAR(run.steps(1).metrics[0].loss / loss.item<double>(), 1, tolerance);
  EXPECT_TRUE(all_close(run.gradients(), expected, tolerance));
}

ON_EACH_DEVICE(Moe);

TEST_P(Moe, MatchesALoopOverExpertsWithAnyAccumulationAndLossScale) {
  for (const Strings& variant :
       {Strings{},
        {"model.score_func=sigmoid", "model.route_scale=2.5", "model.num_shared_experts=0", "model.dense_layers=0"},
        {"model.route_norm=false", "training.local_batch_size=1", "training.global_batch_size=4",
         "grad_scaler.enable=true"}}) {
    SCOPED_TRACE(join(variant));
    check_against_formula(tiny_config(device_name(), kMoe + variant), 2e-5);
  }
}

TEST_P(Moe, MatchesItInSixteenBits) {
  // Rounding would change the choice of a near tie, so every token takes all experts.
  const Strings no_ties = kMoe + Strings{"model.top_k=4", "grad_scaler.init_scale=256"};
  check_against_formula(tiny_config(device_name(), no_ties + Strings{"training.mixed_precision_param=bfloat16"}), 4e-2);
  check_against_formula(tiny_config(device_name(), no_ties + Strings{"training.mixed_precision_param=float16"}), 5e-3);
}

TEST_P(Moe, RecomputationAndEvaluationLeaveLoadsAndBiasAlone) {
  const Strings base = kMoe + Strings{"debug.deterministic=true", "training.mixed_precision_param=bfloat16"};
  TestRun plain(tiny_config(device_name(), base + Strings{"compile.cuda_graph=false"}));
  TestRun other(tiny_config(device_name(), base + Strings{"activation_checkpoint.mode=full"}));
  other.steps(2);
  {
    const at::NoGradGuard evaluating;
    other.trainer->model().forward({at::randint(67, {2, 12}, at::TensorOptions(device()).dtype(at::kLong))});
  }
  EXPECT_EQ(other.steps(2).metrics.back().expert_load, plain.steps(4).metrics.back().expert_load);
  EXPECT_TRUE(at::equal(bias_of(other), bias_of(plain)));
  EXPECT_TRUE(all_close(other.weights(), plain.weights(), 0));
  EXPECT_EQ(other.trainer->is_captured(), on_gpu());
}

TEST_P(Moe, TheBiasMovesAgainstTheLoadWhichIsLoggedPerExpert) {
  TestRun run(
      tiny_config(device_name(), kMoe + Strings{"model.top_k=1", "model.route_norm=false", "metrics.log_norm_freq=1",
                                                "metrics.norm_parameters=layers.1.moe.experts"}));
  const Tensor lopsided = at::tensor({0.0F, 0.0F, 2.0F, 0.0F});
  set_bias(run, lopsided);
  run.steps(1);
  EXPECT_TRUE(is_close(bias_of(run) - lopsided, at::tensor({0.5, 0.5, -1.5, 0.5}) * 1e-3, 1e-3));
  const nlohmann::json line = read_metrics(run.folder.path())[0];
  EXPECT_EQ(line["expert_load"][1], nlohmann::json({0, 0, 48, 0}));
  EXPECT_EQ(line["expert_imbalance"], 4);
  EXPECT_GT(line["track_update_supremum/ep_2/layers.1.moe.experts.w3"], 0);
  EXPECT_EQ(line["track_update_supremum/ep_3/layers.1.moe.experts.w1"], 0);
  EXPECT_TRUE(line.contains("track_param_rms_to_rms/ep_3/layers.1.moe.experts.w2"));
}

TEST_P(Moe, AnExpertThatFallsIdleKeepsItsStateAndGetsAZeroGradient) {
  TestRun run(tiny_config(device_name(), kMoe));
  const std::string momentum = "layers.1.moe.experts.w2/state0";
  const Tensor before = run.steps(2).optimizer_state().at(momentum)[3];
  ASSERT_TRUE(before.any().item<bool>());
  set_bias(run, at::tensor({0.0F, 0.0F, 0.0F, -2.0F}));
  EXPECT_FALSE(run.steps(1).gradients().at("layers.1.moe.experts.w2")[3].any().item<bool>());
  EXPECT_TRUE(is_close(run.optimizer_state().at(momentum)[3], 0.9 * before, 1e-6));
}

void check_parity(const WorldPtr& world, const std::string& device, const Degrees& degrees, int ep,
                  const Strings& more) {
  SCOPED_TRACE(str("ep ", ep, " ", join(more)));
  TestRun alone(tiny_config(device, kMoe + more + Strings{"training.local_batch_size=8"}));
  TestRun run(tiny_config(device, kMoe + more + degrees.overrides(8, 1) +
                                      Strings{str("parallelism.expert_parallel_degree=", ep)}),
              {.world = world});
  const Named start = alone.weights();
  EXPECT_TRUE(all_close(run.weights(), start, 0));
  EXPECT_FALSE(at::equal(start.at("layers.0.moe.experts.w2")[0], start.at("layers.0.moe.experts.w2")[2]));
  EXPECT_TRUE(all_close(run.steps(3).gradients(), alone.steps(3).gradients(), 1e-4));
  EXPECT_TRUE(all_close(difference(run.weights(), start), difference(alone.weights(), start), 1e-3));
  EXPECT_NEAR(run.metrics.back().grad_norm / alone.metrics.back().grad_norm, 1, 1e-4);
  EXPECT_EQ(run.metrics.back().expert_load, alone.metrics.back().expert_load);
  EXPECT_TRUE(at::equal(bias_of(run), bias_of(alone)));
  EXPECT_EQ(run.trainer->is_captured(), device == "cuda" && !mentions(join(more), {"exact"}));
}

void check_mesh(const std::string& device, const Degrees& degrees, int ep) {
  on_ranks(degrees.ranks(), [&](const WorldPtr& world) {
    for (const std::string name : {"adamw", "muon"})
      check_parity(world, device, degrees, ep, {"optimizer.name=" + name});
  });
}

ON_EACH_DEVICE(ExpertMesh);

TEST_P(ExpertMesh, Ep2) { check_mesh(device_name(), {1, 2, 1}, 2); }
TEST_P(ExpertMesh, Ep4) { check_mesh(device_name(), {1, 4, 1}, 4); }
TEST_P(ExpertMesh, Ep2Shard4) { check_mesh(device_name(), {1, 4, 1}, 2); }
TEST_P(ExpertMesh, Ep2Shard2Tp2) { check_mesh(device_name(), {1, 2, 2}, 2); }

TEST(ExpertMeshes, WithoutEpWithReplicasAndUnderOtherOptimizers) {
  on_ranks(4, [](const WorldPtr& world) {
    check_parity(world, "cpu", {1, 2, 2}, 1, {"optimizer.name=dion3", "model.num_experts=3"});
    check_parity(world, "cpu", {2, 1, 2}, 2, {"optimizer.name=normuon", "activation_checkpoint.mode=full"});
    check_parity(world, "cpu", {1, 4, 1}, 4, {"optimizer.name=scion", "parallelism.expert_dispatch=exact"});
  });
}

// Each half then has the 1,024 rows for an expert that make halving worth while.
TEST_P(ExpertMesh, WithoutSharedExpertsTheTokensTravelInHalves) {
  const Strings halves{"model.num_shared_experts=0", "model.top_k=4", "training.seq_len=1025"};
  const auto all_to_alls = [](const Strings& model) {
    const Options options(tiny_config(
        "cpu", kMoe + model + Strings{"training.local_batch_size=1", "parallelism.expert_parallel_degree=2"}));
    const Plan plan = make_plan(options, 2, at::kFloat);
    return std::ranges::find(plan.traffic, "all-to-all", &Plan::Traffic::collective)->launches;
  };
  EXPECT_EQ(all_to_alls(halves), 2 * all_to_alls(halves + Strings{"model.num_shared_experts=1"}));
  on_ranks(2, [&](const WorldPtr& world) {
    for (const Strings& more : {Strings{}, {"parallelism.expert_dispatch=exact", "activation_checkpoint.mode=full"}})
      check_parity(world, device_name(), {1, 2, 1}, 2, halves + more);
  });
}

TEST_P(ExpertMesh, ExactMessagesIdleRanksAndOverflow) {
  on_ranks(2, [&](const WorldPtr& world) {
    check_parity(world, device_name(), {1, 2, 1}, 2, {"parallelism.expert_dispatch=exact"});
    for (const std::string setting : {"expert_dispatch=fixed", "expert_dispatch=exact", "expert_capacity_factor=1"}) {
      TestRun run(
          tiny_config(device_name(),
                      kMoe + Strings{"model.top_k=1", "model.route_norm=false", "parallelism.expert_parallel_degree=2",
                                     "parallelism." + setting, "training.mixed_precision_param=bfloat16"}),
          {.world = world});
      set_bias(run, at::tensor({2.0F, 0.0F, 0.0F, 0.0F}));  // Every token goes to expert 0, so rank 1 receives none.
      const bool tight = setting.ends_with('1');
      EXPECT_EQ(run.steps(3).metrics.back().dropped_choices, tight ? 2 * 2 * 24 : 0) << setting;
      EXPECT_EQ(static_cast<bool>(mentions(run.log->text, {"dropped 96"})), tight);
      EXPECT_EQ(run.metrics.back().skipped, 0);
      for (const Tensor& experts : {run.gradients().at("layers.1.moe.experts.w2"),
                                    run.optimizer_state().at("layers.1.moe.experts.w2/state0")}) {
        EXPECT_TRUE(at::equal(experts.flatten(1).any(1), at::arange(4) == 0)) << setting;
      }
    }
  });
}

TEST_P(ExpertMesh, AnExcessOverTheKeptLoadGivesTheOneProcessResult) {
  const Strings moe = kMoe + Strings{"model.num_experts=8"};
  const Strings with_biases{"model.name=gpt_oss", "model.num_experts=8", "model.top_k=2", "model.ffn_dim=24",
                            "optimizer.eps=1e-4"};
  const Strings put_off{"parallelism.pipeline_parallel_degree=2", "parallelism.expert_parallel_degree=2",
                        "parallelism.pipeline_parallel_schedule=ZBVZeroBubble", "training.local_batch_size=4"};
  const std::vector<std::tuple<Strings, Strings, bool>> cases{
      {moe, {}, false},
      {moe, {}, true},
      {moe, {"activation_checkpoint.mode=full", "training.local_batch_size=1"}, true},
      {with_biases, {"parallelism.expert_parallel_degree=2"}, true},
      {moe + Strings{"model.n_layers=4"}, put_off, true}};
  on_ranks(4, [&](const WorldPtr& world) {
    const Strings mesh{"training.global_batch_size=8", "training.local_batch_size=2",
                       "parallelism.expert_parallel_degree=4", "parallelism.expert_dispatch=fixed",
                       "parallelism.expert_kept_load=1"};
    for (const auto& [model, more, is_skewed] : cases) {
      SCOPED_TRACE(str(join(model), " ", join(more), " ", is_skewed));
      TestRun alone(tiny_config(device_name(), model + Strings{"training.local_batch_size=8"}));
      TestRun run(tiny_config(device_name(), model + mesh + more), {.world = world});
      const Named start = alone.weights();
      for (TestRun* any : {&alone, &run}) {
        any->steps(2);  // The graph is captured at nearly even loads. Then every token goes to rank 0.
        if (is_skewed) set_bias(*any, 100 * (at::arange(8) < 2));
        any->steps(1);
      }
      EXPECT_TRUE(all_close(run.gradients(), alone.gradients(), 1e-4));
      EXPECT_TRUE(all_close(difference(run.weights(), start), difference(alone.weights(), start), 1e-3));
      EXPECT_EQ(run.metrics.back().expert_load.back()[2] == 0, is_skewed);
      EXPECT_EQ(run.trainer->is_captured(), device_name() == "cuda");
    }
  });
}

TEST(TokenExchange, OtherWorkRunsWhileRowsAndTheirGradientsTravel) {
  struct Notes final : Communicator {
    Pending all_gather(Tensors /*wholes*/, Tensors /*pieces*/) override { return {}; }
    Pending reduce_scatter(Tensors /*pieces*/, Tensors /*wholes*/) override { return {}; }
    Pending all_reduce(Tensors /*tensors*/) override { return {}; }
    Pending all_to_all(Tensor received, Tensor sent, Shape /*in*/, Shape /*out*/) override {
      events.emplace_back("start");
      return Pending([this, received, sent] {
        received.copy_(sent);
        events.emplace_back("wait");
      });
    }
    Strings events;
  };
  const auto notes = std::make_shared<Notes>();
  Context context;
  context.dims.ep = Mesh("ep", 2, 1, 0);
  context.dims.ep.attach(notes);
  const Tensor x = at::randn({3, 4}).requires_grad_();
  const auto put_off = std::make_shared<DeferredGradients>();
  put_off->add("w", {}, [&](const Tensors& /*operands*/) { notes->events.emplace_back("put off"); });
  const TokenExchange exchange(context, at::arange(2).repeat({3, 1}), 1);
  const TokenExchange::Arrival sums = exchange.start_combine(exchange.start_dispatch(x, put_off)());
  notes->events.emplace_back("other");
  const Tensor other = on_backward({x}, [&] { notes->events.emplace_back("other's gradient"); })[0];
  (sums() + other).sum().backward();
  EXPECT_EQ(join(notes->events),
            "start, wait, start, other, wait, start, other's gradient, wait, start, put off, wait");
  EXPECT_TRUE(at::equal(x.grad(), at::full({3, 4}, 3.0F)));
}

TEST(MoePlan, AutoTakesExactMessagesWhereFixedOnesWouldNotFit) {
  const auto choices = [](double gib, const Strings& overrides) {
    const Strings file{"job.config_file=" + (source_dir() / "train_configs/bench/30b-x64.yaml").string(),
                       "model.n_layers=2", "parallelism.expert_kept_load=null"};
    Options options(Config::from_arguments(file + overrides));
    options.training.memory_limit_gib = gib;
    const std::vector<MemoryChoice> made = fit_to_memory(options, 64, at::kBFloat16, 0);
    for (const MemoryChoice& choice : made)
      EXPECT_LE(make_plan(options, 64, at::kBFloat16).peak_bytes, choice.limit_bytes);
    EXPECT_EQ(options.parallelism.dispatch.mode == ExpertDispatchOptions::Mode::kExact, !made.empty());
    return made.size();
  };
  EXPECT_EQ(choices(60, {}), 0);
  EXPECT_EQ(choices(12, {}), 1);
  EXPECT_EQ(choices(12, {"compile.cuda_graph=true"}), 0);
}

TEST(MoePlan, ActivationsFollowTheKeptLoadOrTheRealCountsAndNotTheDegree) {
  const auto peak = [](const Strings& overrides) {
    const Strings file{"job.config_file=" + (source_dir() / "train_configs/bench/30b-x64.yaml").string()};
    return make_plan(Options(Config::from_arguments(file + overrides)), 64, at::kBFloat16).peak_bytes;
  };
  const double without_ep = peak({"parallelism.expert_parallel_degree=1"});
  EXPECT_GT(peak({"parallelism.expert_kept_load=null"}), 2 * without_ep);
  EXPECT_LT(peak({}), 1.1 * without_ep);
  EXPECT_LT(peak({"parallelism.expert_dispatch=exact"}), 1.1 * without_ep);
}

TEST(ExpertMeshGpu, ExactMessagesAreNamedWhenAGraphIsDemanded) {
  REQUIRE_GPU();
  on_ranks(2, [](const WorldPtr& world) {
    const Strings settings{"parallelism.expert_parallel_degree=2", "parallelism.expert_dispatch=exact",
                           "compile.cuda_graph=true"};
    EXPECT_TRUE(throws([&] { TestRun(tiny_config("cuda", kMoe + settings), {.world = world}).steps(1); },
                       {"layers.0", "parallelism.expert_dispatch"}));
  });
}

TEST(MoePlan, AutoTakesFixedMessagesUnlessTheyAreMostlyPaddingAndNoGraphIsDemanded) {
  const auto choice = [](int ep, const std::string& graph) {
    const Options options(Config()
                              .set("model.name", "moe")
                              .set("parallelism.expert_parallel_degree", str(ep))
                              .set("compile.cuda_graph", graph));
    const std::string text = compare_expert_dispatch(options, make_plan(options, ep, at::kBFloat16), at::kBFloat16);
    return text.find("(as above)") < text.find("exact") ? std::string("fixed") : std::string("exact");
  };
  EXPECT_EQ(choice(2, "auto"), "fixed");
  EXPECT_EQ(choice(8, "auto"), "exact");
  EXPECT_EQ(choice(8, "true"), "fixed");
}

TEST(MoePlan, ShowsBothKindsOfMessageAndRefusesWhatDoesNotFit) {
  const Strings plan{rhea_program(),     "plan",
                     "--model.name=moe", "--model.flavor=30b-a3b",
                     "--world_size=64",  "--training.local_batch_size=1"};
  Process both(plan + Strings{"--parallelism.expert_parallel_degree=8"});
  EXPECT_EQ(both.wait(), 0);
  EXPECT_TRUE(mentions(both.output(), {"30,532,122,624 parameters", "efsdp 8 x ep 8", "fixed", "exact"}));
  for (const auto& [arguments, message] :
       {std::pair{Strings{"--parallelism.expert_parallel_degree=8", "--model.num_experts=12"},
                  "8 must divide the model's 12 experts"},
        {{"--model.top_k=1"}, "Set route_norm to false"},
        {{"--model.top_k=129"}, "top_k 129 is above num_experts 128"},
        {{"--parallelism.expert_parallel_degree=128"}, "= 64"}}) {
    Process refused(plan + arguments);
    EXPECT_EQ(refused.wait(), 2);
    EXPECT_TRUE(mentions(refused.output(), {message}));
  }
}

TEST(MoePlan, WholeExpertsNeedNoOptimizerExchange) {
  const Strings settings{"parallelism.expert_parallel_degree=2", "optimizer.groups=[{roles: expert, name: muon}]"};
  for (const Plan::Traffic& traffic : make_plan(Options(tiny_config("cpu", kMoe + settings)), 2, at::kFloat).traffic) {
    EXPECT_EQ(traffic.collective == "all-to-all", traffic.mesh == "ep") << traffic.mesh;
  }
}

}  // namespace
}  // namespace rhea::test
