#include "optimizers/rules.h"
#include "support/parity.h"
#include "support/process.h"

namespace rhea::test {
namespace {

Strings sizes(const std::string& section, int dim, int layers) {
  return {str(section, ".dim=", dim), str(section, ".n_heads=", dim / 16), str(section, ".ffn_dim=", 2 * dim),
          str(section, ".n_layers=", layers)};
}

Config sized_config(const std::string& device, const Strings& overrides) {
  return config_for("model: {vocab_size: 67, n_kv_heads: null}", device, overrides);
}

/// The RMS of the last block's output, after a few steps at a high rate.
double output_size(const Strings& settings) {
  TestRun run(sized_config("cpu", settings + Strings{"metrics.activation_rms=true", "lr_scheduler.warmup_steps=0",
                                                     "lr_scheduler.decay_type=constant", "training.max_norm=0",
                                                     "training.local_batch_size=1"}),
              {.data = std::make_shared<OneSequence>()});
  return run.steps(5).metrics.back().from_model.back().second;
}

// The coordinate check.
TEST(Transfer, ActivationsKeepTheirSizeInWidthAndDepth) {
  const Strings companion{"optimizer.companion.lr=0.02"};
  for (const Strings& rule :
       {Strings{"optimizer.lr=0.02"}, Strings{"optimizer.name=muon", "optimizer.lr=0.1"} + companion,
        Strings{"optimizer.name=muon", "optimizer.adjust_lr=rms_norm", "optimizer.lr=0.08"} + companion,
        Strings{"optimizer.name=scion", "optimizer.lr=0.1"}}) {
    SCOPED_TRACE(join(rule));
    const double base = output_size(rule + sizes("model", 64, 2));
    for (const auto& [dim, layers] : {std::pair(256, 2), {64, 16}, {128, 8}}) {
      const double size = output_size(rule + sizes("model", dim, layers) + sizes("mup.base", 64, 2));
      EXPECT_NEAR(std::log2(size / base), 0, 0.35) << dim << " x " << layers;
    }
    EXPECT_GT(std::log2(output_size(rule + sizes("model", 128, 8)) / base), 0.5) << "without it they grow";
  }
}

// SOAP's bases need gradients of full rank, and so real batches.
TEST(Transfer, SoapsActivationsKeepTheirSizeInWidth) {
  for (const char* rule : {"optimizer.name=soap", "optimizer.name=kl_soap"}) {
    const auto size = [&](int dim) {
      TestRun run(sized_config(
          "cpu", sizes("model", dim, 1) + sizes("mup.base", 32, 1) +
                     Strings{rule, "optimizer.lr=0.01", "metrics.activation_rms=true", "model.vocab_size=256",
                             "training.dataset=files", "training.dataset_path=" + (source_dir() / "LICENSE").string(),
                             "training.seq_len=32", "training.local_batch_size=16", "training.steps=40",
                             "lr_scheduler.warmup_steps=10", "lr_scheduler.decay_type=constant"}));
      return run.steps(40).metrics.back().from_model.back().second;
    };
    EXPECT_NEAR(std::log2(size(128) / size(32)), 0, 0.35) << rule;
  }
}

TEST(Transfer, HyperballsRateFallsOnlyUnderAnElementwiseRule) {
  const Strings wider =
      sizes("model", 128, 1) + sizes("mup.base", 32, 1) + Strings{"optimizer.lr=1", "optimizer.hyperball=true"};
  EXPECT_TRUE(mentions(TestRun(sized_config("cpu", wider)).log->text, {"Hyperball, lr 0.5,"}));
  EXPECT_TRUE(
      mentions(TestRun(sized_config("cpu", wider + Strings{"optimizer.name=muon"})).log->text, {"Hyperball, lr 1,"}));
}

// Width x 2 and depth x 4. The tables in the papers have multipliers in the forward pass, which are folded in here.
TEST(Transfer, FirstWeightsRatesAndDecaysAreThoseOfThePapers) {
  struct Expected {
    std::string name;
    double deviation, rate, decay;  // Of the base's.
  };
  const auto check = [](const Strings& rule, const std::vector<Expected>& all) {
    const Strings settings = rule + Strings{"optimizer.lr=1e-3"};
    const Strings scaled = sizes("model", 256, 4) + sizes("mup.base", 128, 1);
    const auto change = [&](const Strings& more, double weight_decay) {
      const TestRun run(sized_config("cpu", settings + more + Strings{str("optimizer.weight_decay=", weight_decay)}));
      const Named start = run.weights();
      injected_step(run, 1);
      return std::pair(start, difference(run.weights(), start));
    };
    const auto [base_start, base_step] = change(sizes("model", 128, 1), 0);
    const auto [start, step] = change(scaled, 0);
    const Named decay = difference(change(scaled, 100).second, step);
    const auto rms = [](const Tensor& x) { return x.square().mean().sqrt().item<double>(); };
    for (const auto& [name, deviation, rate, shrinking] : all) {
      SCOPED_TRACE(str(join(rule), " ", name));
      const std::string ours = name.starts_with("layers.0") ? "layers.3" + name.substr(8) : name;
      EXPECT_NEAR(rms(start.at(ours)) / rms(base_start.at(name)) / deviation, 1, 0.03);
      EXPECT_NEAR(rms(step.at(ours)) / rms(base_step.at(name)) / rate, 1, 1e-3);
      const bool decays_last = std::ranges::count(rule, "optimizer.name=soap") > 0;
      EXPECT_NEAR(rms(decay.at(ours)) / rms(start.at(ours) + (decays_last ? 1 : 0) * step.at(ours)) / 0.1 / shrinking,
                  1, 1e-3);
    }
  };
  const double root = std::sqrt(0.5);
  check({}, {{"tok_embeddings.weight", 1, 1, 1},
             {"layers.0.attention.wq.weight", root, 0.5, 1},
             {"layers.0.feed_forward.w2.weight", root / 4, 0.5 / 4, 1},
             {"layers.0.ffn_norm.weight", 1, 1, 1},
             {"output.weight", 0.5, 0.5, 1}});
  check({"mup.alpha=0.5"}, {{"layers.0.attention.wq.weight", root, 0.5 / 2, 0.5},
                            {"layers.0.attention.wo.weight", root / 2, 0.5 / 4, 0.5},
                            {"layers.0.ffn_norm.weight", 1, 0.5, 0.5}});
  // An orthogonal matrix's entries fall as 1 / sqrt(width) by themselves.
  for (const char* adjust : {"optimizer.adjust_lr=spectral_norm", "optimizer.adjust_lr=rms_norm"}) {
    check({"optimizer.name=muon", "optimizer.orthogonalizer=svd", adjust},
          {{"layers.0.feed_forward.w1.weight", root, root, 1}, {"output.weight", 0.5, 0.5, 1}});
  }
  check({"optimizer.name=soap"}, {{"layers.0.feed_forward.w1.weight", root, root, 1}});
}

TEST(Transfer, EpsFollowsTheGradientsAndTheBaseItselfIsUnchanged) {
  const TestRun run(sized_config("cpu", sizes("model", 64, 4) + sizes("mup.base", 32, 1) +
                                            Strings{"optimizer.lr=1", "optimizer.eps=1", "optimizer.weight_decay=0"}));
  const Named start = run.weights();
  injected_step(run, 1);
  const Named step = difference(start, run.weights());
  for (const Parameter* p : run.trainer->model().parameters()) {
    const Tensor g = injected_gradient(*p, 1);
    for (const auto& [name, rate, eps] : {std::tuple("tok_embeddings.weight", 1.0, 0.5),
                                          {"output.weight", 0.5, 1.0},
                                          {"layers.1.attention.wk.weight", 0.5, 0.125},
                                          {"layers.1.attention.wo.weight", 0.125, 0.5}}) {
      EXPECT_TRUE(p->name != name || is_close(step.at(name), rate * g / (g.abs() + eps), 1e-5)) << name;
    }
  }
  EXPECT_TRUE(mentions(run.log->text, {"lr 0.125, weight decay 0, eps x 0.5: layers.N.attention.wo.weight"}));
  EXPECT_EQ(Options(Config::from_yaml(run.trainer->options().resolved)).resolved, run.trainer->options().resolved);
  EXPECT_TRUE(all_close(TestRun(tiny_config("cpu", {"mup.base.dim=40"})).steps(2).weights(),
                        TestRun(tiny_config("cpu")).steps(2).weights(), 0));
}

TEST(Transfer, EveryFamilyScalesOrSaysWhyNot) {
  const auto plan = [](const std::string& model, const Strings& overrides) {
    return join(
        make_plan(Options(config_for("model: {name: " + model + "}", "cpu", overrides)), 1, at::kFloat, false).grouping,
        "\n");
  };
  const Strings deeper{"model.n_layers=4", "mup.base.n_layers=2", "optimizer.lr=1", "optimizer.weight_decay=0"};
  for (const auto& [model, outputs] : std::map<std::string, std::string>{
           {"moe", "layers.N.attention.wo.weight, layers.N.moe.experts.w2, layers.N.moe.shared_experts.w2.weight\n"},
           {"olmo2", "layers.N.post_attention_norm.weight, layers.N.post_ffn_norm.weight\n"},
           {"gpt_oss",
            "layers.N.attention.wo.weight, layers.N.attention.wo.bias, layers.N.moe.experts.w2, "
            "layers.N.moe.experts.w2_bias\n"},
           {"deepseek_v3", "layers.N.attention.wo.weight, layers.N.feed_forward.w2.weight, layers.N.moe.experts.w2, "}})
    EXPECT_TRUE(mentions(plan(model, deeper) + "\n", {"lr 0.5, weight decay 0: " + outputs})) << model;
  EXPECT_TRUE(throws([&] { plan("gemma3", deeper); }, {"cannot change the depth", "branch_outputs"}));
  EXPECT_TRUE(throws([&] { plan("llama3", {"mup.base.dim=128"}); }, {"heads of size", "n_heads"}));
  EXPECT_TRUE(throws([&] { plan("llama3", {"mup.base.dims=128"}); }, {"mup.base.dims"}));
  EXPECT_TRUE(throws([&] { plan("llama3", {"mup.base.flavor=1b"}); }, {"not a flavor"}));
  const Strings wider = sizes("model", 64, 1) + sizes("mup.base", 32, 1) + Strings{"model.n_kv_heads=null"};
  EXPECT_TRUE(throws([&] { plan("llama3", wider + Strings{"model.tie_embeddings=true"}); }, {"tied"}));
  EXPECT_TRUE(
      throws([&] { plan("llama3", wider + Strings{"optimizer.name=test_lamb"}); }, {"test_lamb", "direction_norm"}));
}

ON_EACH_DEVICE(TransferMesh);

TEST_P(TransferMesh, GivesTheSameRunUnderTpAndInAPipeline) {
  on_ranks(2, [&](const WorldPtr& world) {
    const Strings model = sizes("model", 64, 2) + sizes("mup.base", 32, 1) +
                          Strings{"optimizer.eps=1e-6", "optimizer.beta1=[[1, 0.5], [4, 0.9]]"};
    for (const char* mesh : {"parallelism.tensor_parallel_degree=2", "parallelism.pipeline_parallel_degree=2"})
      check_parity(world, device_name(), sized_config, model, {mesh, "training.local_batch_size=24"});
  });
}

}  // namespace
}  // namespace rhea::test
