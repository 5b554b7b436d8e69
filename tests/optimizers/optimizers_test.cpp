#include <c10/core/CachingDeviceAllocator.h>

#include <numbers>

#include "optimizers/rules.h"
#include "rhea/framework/optim/matrix_rule.h"
#include "rhea/framework/optim/orthogonalizer.h"
#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

Tensor transform_whole(Matrices parts, const ExchangeGroup& group, const std::function<Tensor(Matrices)>& transform) {
  const Shape runs = group.even_runs(parts.values.size(0));
  MatrixExchange exchange(std::move(parts), group, runs);
  exchange.transform(transform);
  return exchange.finish();
}

/// A matrix rule in plain ATen, as a plugin would write one: momentum scaled to a unit Frobenius norm.
class UnitMomentum final : public MatrixRule {
 public:
  void describe(Schema& s) override { s.field("keep", keep_, "Share of momentum kept"); }
  std::vector<Companion> companions() const override { return {{"companion", {Role::kVector}, "{name: adamw}"}}; }
  MatrixPlan plan(const Parameter& /*parameter*/) const override { return {.states = {{"momentum"}}}; }

  Matrices prepare(MatrixBatch& batch) const override {
    const Tensor momentum = keep_ * batch.state[0] + batch.gradients();
    batch.commit(batch.state[0], momentum);
    return {momentum, batch.layout};
  }

  Tensor transform(Matrices x, const MatrixBatch& /*batch*/) const override {
    return x.values / (x.values.norm(2, {1, 2}, true) + 1e-8);
  }

 private:
  double keep_ = 0.9;
};

RHEA_REGISTER_MATRIX_OPTIMIZER("unit_momentum", UnitMomentum);

const std::vector<Strings> kOptimizers{{"optimizer.name=lion"},
                                       {"optimizer.name=muon", "optimizer.nesterov=true"},
                                       {"optimizer.name=normuon", "optimizer.orthogonalizer=gram"},
                                       {"optimizer.name=dion2", "optimizer.orthogonalizer=gram"},
                                       {"optimizer.name=dion3", "optimizer.fraction=0.5"},
                                       {"optimizer.name=scion", "optimizer.momentum=0.1"},
                                       {"optimizer.name=unit_momentum"}};

/// Wide enough for the Hopper kernel.
const Strings kWideBf16{"model.dim=256", "model.head_dim=64", "model.ffn_dim=392", "training.gradient_dtype=float32",
                        "training.mixed_precision_param=bfloat16"};

/// The change of the weights over optimizer steps on gradients that depend only on the step and the name.
Named injected_updates(const TestRun& run, int steps = 3) {
  const Named start = run.weights();
  for (int step = 1; step <= steps; ++step) injected_step(run, step);
  return difference(run.weights(), start);
}

void check_mesh(const std::string& device, const Degrees& degrees) {
  on_ranks(degrees.ranks(), [&](const WorldPtr& world) {
    for (const Strings& optimizer : kOptimizers) {
      SCOPED_TRACE(join(optimizer));
      TestRun alone(tiny_config(device, optimizer + Strings{"training.local_batch_size=12"}));
      TestRun run(tiny_config(device, optimizer + degrees.overrides(12, 1)), {.world = world});
      const Named start = alone.weights();
      EXPECT_TRUE(
          all_close(difference(run.steps(5).weights(), start), difference(alone.steps(5).weights(), start), 1e-3));
      EXPECT_TRUE(all_close(run.optimizer_state(), alone.optimizer_state(), 1e-3));
      EXPECT_EQ(run.trainer->is_captured(), device == "cuda");
      EXPECT_TRUE(
          all_close(injected_updates(TestRun(tiny_config(device, optimizer + kWideBf16 + degrees.overrides(12, 1)),
                                             {.world = world})),
                    injected_updates(TestRun(tiny_config(device, optimizer + kWideBf16))), 1e-2));
    }
  });
}

ON_EACH_DEVICE(OptimizerMesh);

TEST_P(OptimizerMesh, Shard3) { check_mesh(device_name(), {1, 3, 1}); }
TEST_P(OptimizerMesh, Tp2) { check_mesh(device_name(), {1, 1, 2}); }
TEST_P(OptimizerMesh, Shard2Tp2) { check_mesh(device_name(), {1, 2, 2}); }
TEST_P(OptimizerMesh, Replicate2Shard2) { check_mesh(device_name(), {2, 2, 1}); }

TEST(Exchange, EachMatrixIsTransformedOnExactlyOneRankOfAllReplicas) {
  on_ranks(4, [](const WorldPtr& world) {
    const TestRun run(tiny_config("cpu", Degrees{2, 2, 1}.overrides(4, 1)), {.world = world});
    const ParallelDims& dims = run.trainer->dims();
    for (const int64_t count : {1, 5, 8}) {
      const Tensor wholes =
          at::arange(count * 3, at::kFloat).view({count, 1, 3});  // One row: the second shard is empty.
      const Layout layout({1, 3}, {{0, dims.dp_shard}});
      const Tensor seen = at::zeros({1});
      const Tensor result =
          transform_whole({layout.box().of(wholes), layout}, {dims.model, dims.dp_replicate}, [&](const Matrices& x) {
            seen.add_(x.values.size(0));
            return x.values.flip(2);
          });
      EXPECT_TRUE(at::equal(result, layout.box().of(wholes.flip(2))));
      EXPECT_LE(seen.item<int64_t>(), ceil_div(count, 4));
      dims.world.all_reduce(seen);
      EXPECT_EQ(seen.item<int64_t>(), count);
    }
  });
}

TEST(Exchange, BrokenInvariantsThrowBeforeAnyCollective) {
  const ParallelDims dims({.tensor = 2}, 8, 0);  // Not connected, so a collective would throw another error.
  const Layout layout({18, 4}, {{0, dims.dp_shard}});
  static_assert(!std::is_constructible_v<Matrices, Tensor>, "the global size is a required argument");
  EXPECT_TRUE(throws<Error>([&] { Matrices(at::ones({2, 6, 4}), layout); }, {"[2, 6, 4]", "[18, 4]"}));
  EXPECT_TRUE(throws<Error>([&] { transform_whole({at::ones({2, 5, 4}), layout}, {dims.tp, {}}, nullptr); },
                            {"cut over dp_shard", "on tp"}));
  EXPECT_TRUE(throws(
      [] {
        make_plan(Options(tiny_config("cpu", {"optimizer.name=dion2", "optimizer.selection_scope=local",
                                              "parallelism.tensor_parallel_degree=2"})),
                  4, at::kFloat);
      },
      {"local", "both axes"}));
}

TEST(ExchangeGpu, ScratchIsBoundedWhateverTheModelsSizeAndIsWhatThePlanSays) {
  REQUIRE_GPU();
  constexpr double kGib = 1 << 30;
  for (const Strings& model : {Strings{"model.flavor=1b"}, {"model.flavor=70b", "model.n_layers=2"}}) {
    const Config config =
        Config::from_arguments(model + Strings{"optimizer.name=muon", "model.vocab_size=256", "training.dataset=random",
                                               "training.local_batch_size=1", "training.seq_len=8"});
    const TestRun run(config);
    for (Parameter* parameter : run.trainer->model().parameters()) parameter->has_grad = true;
    const at::Device gpu = run.trainer->model().context().device;
    const double before = allocated_bytes(gpu).value_or(0);
    at::getDeviceAllocator(at::kCUDA)->resetPeakStats(gpu.index());
    plain_step(run.trainer->optimizer(), gpu);
    const double measured = (peak_memory(gpu).allocated_bytes - before) / kGib;
    const Plan plan = make_plan(Options(config), 1, at::kBFloat16);
    EXPECT_LT(measured, 1.25) << join(model);
    EXPECT_NEAR(measured, (plan.peak_bytes - plan.persistent_bytes()) / kGib, 0.15) << join(model);
  }
}

TEST(IsClose, SeesAFewWrongElementsAmongMillions) {
  const Tensor right = at::randn({1 << 22});
  Tensor wrong = right.clone();
  EXPECT_TRUE(is_close(wrong.to(at::kBFloat16), right, 0x1p-8));
  wrong.slice(0, 0, 20).zero_();
  EXPECT_FALSE(is_close(wrong, right, 0x1p-7));
}

ON_EACH_DEVICE(Optimizers);

TEST_P(Optimizers, Fp32IterationsMatchTheirPolynomialsOnTheSingularValuesInFp64) {
  using Method = Orthogonalizer::Method;
  for (const Shape& shape : {Shape{2, 136, 264}, {2, 264, 136}, {1, 128, 128}}) {
    const Tensor x = at::randn(shape);
    const Tensor exact = x.to(at::kDouble);

    // Jordan's iteration from its definition, with no code of rhea's.
    auto [u, s, vh] = at::linalg_svd(exact, /*full_matrices=*/false);
    s = s / (s.norm(2, 1, true) + 1e-8);
    for (int step = 0; step < 5; ++step) s = 3.4445 * s - 4.7750 * s.pow(3) + 2.0315 * s.pow(5);
    const auto in_fp32 = [&](Method method) {
      return Orthogonalizer{.method = method}(Matrices::whole(x.to(device(), at::kFloat, false, true)));
    };
    EXPECT_TRUE(is_close(in_fp32(Method::kJordan), (u * s.unsqueeze(1)).matmul(vh), 1e-5));

    // The reference vectors vouch for the others in fp64. A product in TF32 or bf16 would be off by 1e-3.
    for (const Method method : {Method::kPolarExpress, Method::kQuintic5, Method::kPolarExpress101, Method::kGram})
      EXPECT_TRUE(is_close(in_fp32(method), Orthogonalizer{.method = method}(Matrices::whole(exact.clone())), 3e-5))
          << static_cast<int>(method);
  }
}

TEST_P(Optimizers, WithATinyEpsNoOrthogonalizerSeesTheGradientsScale) {
  const Tensor x = at::randn({1, 24, 40}).to(device());
  for (const char* name : {"polar_express", "quintic5", "jordan", "polar_express_101", "gram", "svd"}) {
    Orthogonalizer orthogonalize;
    Schema::read(parse_yaml(str("{eps: 1e-30, orthogonalizer: ", name, "}"), name),
                 [&](Schema& s) { orthogonalize.describe(s); });
    EXPECT_TRUE(is_close(orthogonalize(Matrices::whole(x * 0x1p-36)), orthogonalize(Matrices::whole(x.clone())), 1e-5))
        << name;
  }
}

TEST(OptimizerOptions, ANumberIsCheckedAsTheFloatThatKernelsGet) {
  const auto refuses = [](const Strings& overrides, const std::string& word) {
    return throws([&] { const Options options(tiny_config("cpu", overrides)); },
                  {split(overrides.back(), '=')[0], word});
  };
  for (const char* number : {"optimizer.lr=1e-50", "optimizer.weight_decay=1e39", "optimizer.eps=1e-44",
                             "model.norm_eps=1e-46", "training.max_norm=1e-60", "grad_scaler.min_scale=1e-40"})
    EXPECT_TRUE(refuses({number}, "fp32"));
  EXPECT_TRUE(refuses({"optimizer.name=muon", "optimizer.eps=1e-50"}, "fp32"));
  EXPECT_TRUE(refuses({"model.name=moe", "model.route_scale=1e40"}, "fp32"));
  EXPECT_TRUE(refuses({"optimizer.name=normuon", "optimizer.muon_beta2=0.999999999"}, "is 1 in fp32"));
  EXPECT_TRUE(refuses({"optimizer.beta2=0.999999999"}, "below 1"));
}

TEST_P(Optimizers, HalfPrecisionIterationsStayCloseToFp32OnLargerMatrices) {
  for (const Shape& shape : {Shape{3, 264, 520}, {3, 520, 264}, {2, 256, 256}}) {
    const Tensor x = at::randn(shape).to(device(), at::kBFloat16);
    for (const auto& [method, limit] :
         {std::pair{Orthogonalizer::Method::kGram, 0.02}, {Orthogonalizer::Method::kPolarExpress, 0.06}}) {
      const Orthogonalizer orthogonalize{.method = method};
      EXPECT_TRUE(is_close(orthogonalize(Matrices::whole(x.clone())),
                           orthogonalize(Matrices::whole(x.cpu().to(at::kDouble))), limit))
          << str(at::IntArrayRef(shape));
    }
  }
}

TEST_P(Optimizers, EachLogicalMatrixIsOrthogonalizedAloneWithTheNamedShapeFactor) {
  const Strings model{
      "model.dim=256",           "model.n_heads=8",     "model.n_kv_heads=4",           "model.ffn_dim=512",
      "model.n_layers=1",        "optimizer.name=muon", "optimizer.orthogonalizer=svd", "optimizer.lr=1",
      "optimizer.weight_decay=0"};
  // wk is 64 x 256, wq 128 x 256, and w3 512 x 256.
  const std::map<std::string, std::array<double, 3>> factors{
      {"none", {1, 1, 1}},
      {"spectral_norm", {0.5, std::sqrt(0.5), std::numbers::sqrt2}},
      {"rms_norm", {3.2, 3.2, 3.2 * std::numbers::sqrt2}}};
  for (const auto& [name, expected] : factors) {
    const Named updates =
        injected_updates(TestRun(tiny_config(device_name(), model + Strings{"optimizer.adjust_lr=" + name})), 1);
    const std::array matrices{"attention.wk", "attention.wq", "feed_forward.w3"};
    for (size_t i = 0; i < matrices.size(); ++i) {
      const Tensor values = at::linalg_svdvals(updates.at(str("layers.0.", matrices.at(i), ".weight")));
      EXPECT_TRUE(is_close(values, at::full_like(values, expected.at(i)), 1e-3)) << name << " " << matrices.at(i);
    }
  }
}

TEST_P(Optimizers, ScionUsesRowRulesForTheEmbeddingAndHeadAndNoFloorElsewhere) {
  const Named updates =
      injected_updates(TestRun(tiny_config(device_name(), {"optimizer.name=Scion", "optimizer.orthogonalizer=svd",
                                                           "optimizer.lr=1", "optimizer.unconstrained=true"})),
                       1);
  EXPECT_TRUE(is_close(updates.at("tok_embeddings.weight").norm(2, 1), at::full({67}, std::sqrt(40)), 1e-4));
  EXPECT_TRUE(is_close(updates.at("output.weight").norm(2, 1), at::full({67}, 1 / std::sqrt(40)), 1e-4));
  EXPECT_TRUE(is_close(at::linalg_svdvals(updates.at("layers.0.attention.wk.weight")),
                       at::full({32}, std::sqrt(32 / 40.0)), 1e-3));
  EXPECT_NEAR(updates.at("norm.weight").square().mean().item<double>(), 1, 1e-4);
}

TEST_P(Optimizers, AllObeyTheSkipFlag) {
  const Tensor poison = at::ones({1}, device());
  const ProbeHook hook([&](const Tensor& hidden, Weight& /*spare*/) { return scale_gradient(hidden, poison); });
  for (const Strings& optimizer : kOptimizers) {
    poison.fill_(1);
    TestRun run(probe_config(device_name(), optimizer + Strings{"training.mixed_precision_param=bfloat16"}));
    const Named weights = run.steps(2).weights();
    const Named state = run.optimizer_state();
    poison.fill_(NAN);
    EXPECT_TRUE(all_close(run.steps(1).weights(), weights, 0)) << join(optimizer);
    EXPECT_TRUE(all_close(run.optimizer_state(), state, 0)) << join(optimizer);
  }
}

TEST_P(Optimizers, AllFollowBothSchedules) {
  const auto no_gradient = masked_source(67, [](int64_t /*sample*/) { return 0; });
  for (const Strings& optimizer : kOptimizers) {
    TestRun run(tiny_config(device_name(), optimizer + Strings{"optimizer.lr=0.3", "optimizer.weight_decay=1",
                                                               "lr_scheduler.weight_decay_type=linear"}),
                {.data = no_gradient});
    Named expected = run.weights();
    for (auto& entry : expected) entry.second *= (1 - 0.1) * (1 - 0.2 * 0.95) * (1 - 0.3 * 0.9);
    EXPECT_TRUE(all_close(run.steps(3).weights(), expected, 1e-6)) << join(optimizer);
  }
}

TEST(OptimizersGpu, ReplaysMatchEagerSteps) {
  REQUIRE_GPU();
  for (const Strings& optimizer : kOptimizers) {
    const Strings settings = optimizer + kWideBf16 + Strings{"debug.deterministic=true"};
    TestRun graphed(tiny_config("cuda", settings + Strings{"compile.cuda_graph=true"}));
    EXPECT_TRUE(
        all_close(graphed.steps(6).weights(),
                  TestRun(tiny_config("cuda", settings + Strings{"compile.cuda_graph=false"})).steps(6).weights(), 0))
        << join(optimizer);
    EXPECT_TRUE(computes_with_rounded_masters(graphed));
  }
  TestRun svd(tiny_config("cuda", {"optimizer.name=muon", "optimizer.orthogonalizer=svd"}));
  EXPECT_FALSE(svd.steps(3).trainer->is_captured());
  EXPECT_TRUE(mentions(svd.log->text, {"the optimizer muon"}));
}

TEST(Groups, TheFirstMatchWinsCompanionsTakeTheRestAndAllArePrinted) {
  TestRun run(tiny_config(
      "cpu", {"optimizer.name=muon", "optimizer.mu=0.5", "optimizer.companion.lr=0.25", "model.qkv_bias=true",
              R"(optimizer.groups=[{pattern: 'layers\.0\..*w[12]', name: muon, lr: 0}, {roles: head, name: lion}])"}));
  EXPECT_TRUE(
      mentions(run.log->text, {"muon (override:1: optimizer.groups[0]; lr 0,", "lion (", "): output.weight (1 tensor)",
                               "adamw (optimizer.companion; lr 0.25, weight decay 0.01): tok_embeddings.weight, "
                               "layers.N.attention_norm.weight, layers.N.attention.wq.bias"}));
  const Named change = injected_updates(run);
  EXPECT_EQ(change.at("layers.0.feed_forward.w1.weight").norm().item<float>(), 0);
  EXPECT_GT(change.at("layers.1.feed_forward.w1.weight").norm().item<float>(), 0);
  const Named state = run.optimizer_state();
  for (const auto& [name, weight] : change) {
    EXPECT_EQ(state.contains(name + "/momentum"), name.starts_with("layers") && weight.dim() == 2) << name;
    EXPECT_NE(state.contains(name + "/momentum"), state.contains(name + "/step")) << name;
  }
  const std::string& resolved = run.trainer->options().resolved;
  EXPECT_NE(resolved.find("mu: 0.5"), resolved.rfind("mu: 0.5")) << "the first group inherits it";
  EXPECT_EQ(Options(Config::from_yaml(resolved)).resolved, resolved);
}

TEST(Groups, AScionGroupKeepsItsRolesRuleAndItsOwnDecay) {
  const std::string yaml =
      "optimizer: {name: scion, unconstrained: false, head: {weight_decay: 0}, groups: [{roles: embedding, name: "
      "scion}]}";
  const Options options(Config::from_yaml(yaml));
  EXPECT_EQ(options.optimizer.main().step.weight_decay, 1);
  EXPECT_EQ(options.optimizer.groups[1].step.weight_decay, 1);
  EXPECT_EQ(options.optimizer.groups[2].step.weight_decay, 0);
  EXPECT_NE(options.resolved.find("embed_sqrt"), options.resolved.rfind(" embed_sqrt") + 1);
  EXPECT_EQ(Options(Config::from_yaml(options.resolved)).resolved, options.resolved);
  EXPECT_TRUE(throws([&] { Options(Config::from_yaml(yaml).set("optimizer.weight_decay", "0.5")); }, {"both set"}));
}

TEST(Orthogonalizer, SvdLeavesTheNullSpaceAlone) {
  const Tensor x = at::randn({1, 40, 3}).bmm(at::randn({1, 3, 24}));
  EXPECT_NEAR(Orthogonalizer{.method = Orthogonalizer::Method::kSvd}(Matrices::whole(x)).square().sum().item<double>(),
              3, 1e-4);
}

TEST(Groups, MistakesAreRefused) {
  const auto refuses = [](const std::string& yaml, const Strings& parts) {
    return throws(
        [&] { make_plan(Options(Config::from_yaml("optimizer: " + yaml, "run.yaml")), 1, at::kFloat, false); }, parts);
  };
  EXPECT_TRUE(refuses("{groups: [{pattern: q_proj}]}",
                      {"run.yaml:1", "q_proj", "matches no parameter", "layers.N.attention.wq.weight"}));
  EXPECT_TRUE(refuses("{groups: [{pattern: '*norm'}]}", {"not a regular expression", ".*"}));
  EXPECT_TRUE(refuses("{groups: [{roles: vector}, {pattern: norm}]}", {"groups[1] gets no parameter"}));
  EXPECT_TRUE(refuses("{groups: [{lr: 1}]}", {"pattern or roles"}));
  EXPECT_TRUE(refuses("{name: muon, groups: [{roles: vector, lr: 1}]}", {"groups[0].name must be given"}));
  EXPECT_TRUE(refuses("{name: muon, groups: [{roles: vector, name: muon}]}", {"norm.weight is a vector"}));
  EXPECT_TRUE(refuses("{name: muon, companion: {mu: 1}}", {"optimizer.companion.mu", "With name: adamw"}));
  EXPECT_TRUE(refuses("{name: muon, num_heads: 2, split_sizes: [1, 2]}", {"cannot be combined"}));
  EXPECT_TRUE(refuses("{name: muon, num_heads: 7}", {"num_heads 7"}));
  EXPECT_TRUE(refuses("{name: muon, split_sizes: [1, 2]}", {"must add up"}));
  EXPECT_TRUE(refuses("{name: dion2, fraction: 0}", {"must be above 0"}));
  EXPECT_TRUE(refuses("{name: dion2, split_sizes: [1, 2]}", {"unknown key"}));
  EXPECT_TRUE(refuses("{name: dion3, cautious_wd: true}", {"cautious_wd"}));
  EXPECT_TRUE(refuses("{name: disco, light: true, nesterov: true}", {"light"}));
}

}  // namespace
}  // namespace rhea::test
