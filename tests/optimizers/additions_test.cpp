// Hyperball, QK-clip, the weights' average and SOAP's default start, each beside its formula in double precision.
#include "optimizers/rules.h"

namespace rhea::test {
namespace {

ON_EACH_DEVICE(Additions);

TEST_P(Additions, HyperballStepsByAShareOfEachMatrixsFirstNormAndReturnsToIt) {
  constexpr double kLr = 0.05;
  for (const std::string rule : {"adamw", "muon"}) {
    SCOPED_TRACE(rule);
    Strings settings{"model.name=moe",         "model.num_experts=3",     "model.moe_inter_dim=24",
                     "optimizer.name=" + rule, str("optimizer.lr=", kLr), "optimizer.weight_decay=0.5"};
    if (rule == "muon") settings.emplace_back("optimizer.orthogonalizer=svd");
    const TestRun run(tiny_config(device_name(), settings + Strings{"optimizer.hyperball=true"}));
    const TestRun plain(tiny_config(device_name(), settings));
    const Named start = run.weights();
    for (int step = 1; step <= 3; ++step) {
      for (const TestRun* each : {&run, &plain}) injected_step(*each, step);
    }
    Named expected = plain.weights();  // For all but the blocks' matrices.
    for (const Parameter* parameter : run.trainer->model().parameters()) {
      if (parameter->role != Role::kMatrix && parameter->role != Role::kExpert) continue;
      const auto norms = [](const Tensor& x) { return x.norm(2, {-2, -1}, true); };
      Tensor p = start.at(parameter->name).to(at::kDouble);
      const Tensor radius = norms(p);
      Tensor mean = at::zeros_like(p);
      Tensor square = at::zeros_like(p);
      for (int step = 1; step <= 3; ++step) {
        const Tensor g = injected_gradient(*parameter, step).to(at::kDouble);
        mean = (rule == "muon" ? 0.95 : 0.9) * mean + g;  // Constant factors cancel.
        square = 0.95 * square + 0.05 * g * g;
        const auto [left, values, right] = at::linalg_svd(mean, /*full_matrices=*/false);
        const Tensor u =
            rule == "muon" ? left.matmul(right) : mean / ((square / (1 - std::pow(0.95, step))).sqrt() + 1e-8);
        p = p - kLr * radius * u / norms(u);
        p = radius * p / norms(p);
      }
      expected[parameter->name] = p.to(at::kFloat);
    }
    EXPECT_TRUE(all_close(difference(run.weights(), start), difference(expected, start), 1e-4));
  }
}

TEST_P(Additions, HyperballsTrackedUpdateHasTheRelativeSizeOfTheRate) {
  TestRun run(
      tiny_config(device_name(), {"optimizer.hyperball=true", "optimizer.lr=0.03", "metrics.log_norm_freq=3",
                                  "metrics.norm_parameters=0.attention.wk", "metrics.norms_to_log=frobenius_norm"}));
  const StepMetrics::Values norms = run.steps(3).metrics.back().extra;
  EXPECT_NEAR(norms.at(1).second / norms.at(0).second, 0.03, 1e-6);
}

double logged(const StepMetrics& metrics, const std::string& key) {
  return std::map(metrics.from_model.begin(), metrics.from_model.end()).at(key);
}

TEST_P(Additions, QkClipScalesAGroupsQueriesAndKeysByItsLargestScore) {
  constexpr double kThreshold = 0.045;
  const Strings settings{"model.n_layers=1",
                         "model.qkv_bias=true",
                         "model.rope_theta=1e30",
                         "optimizer.lr=0",
                         "optimizer.qk_clip.query_share=0.25",
                         str("optimizer.qk_clip.threshold=", kThreshold)};
  TestRun run(tiny_config(device_name(), settings), {.data = std::make_shared<OneSequence>()});
  for (const Parameter* parameter : run.trainer->model().parameters()) {
    const Tensor& master = parameter->master.local();
    if (parameter->name.ends_with("bias")) master.copy_(0.02 * injected_gradient(*parameter, 1));
    // Only the first pair of a head turns noticeably, so without it the formula needs no rotation.
    if (parameter->name.find("wq") != std::string::npos) master.view({8, 8, -1}).select(1, 0).zero_();
    if (parameter->name.find("wk.weight") != std::string::npos) master.slice(0, 0, 16).mul_(3);
  }
  Named expected = run.weights();
  const auto of = [&](const std::string& name) -> Tensor& { return expected.at("layers.0.attention." + name); };
  Tensor x = expected.at("tok_embeddings.weight").index({(7 * at::arange(12).square() + 3) % 67});
  x = x * (x.square().mean(1, true) + 1e-5).rsqrt();
  const Tensor q = at::linear(x, of("wq.weight"), of("wq.bias")).view({12, 2, 2, 16});
  const Tensor k = at::linear(x, of("wk.weight"), of("wk.bias")).view({12, 2, 16});
  const Tensor scores = at::einsum("tghc,sgc->ghts", {q, k}) / 4 + at::full({12, 12}, -INFINITY).triu(1);
  const Tensor largest = scores.amax({1, 2, 3});
  ASSERT_GT(largest[0].item<double>(), kThreshold);
  ASSERT_LT(largest[1].item<double>(), kThreshold);
  const Tensor factors = (kThreshold / largest).clamp_max(1).unsqueeze(1);
  for (const std::string part : {".weight", ".bias"}) {
    of("wq" + part).view({2, -1}).mul_(factors.pow(0.25));
    of("wk" + part).view({2, -1}).mul_(factors.pow(0.75));
  }
  EXPECT_TRUE(all_close(run.steps(1).weights(), expected, 1e-3));
  EXPECT_NEAR(logged(run.metrics[0], "max_attention_score") / largest[0].item<double>(), 1, 1e-3);
  EXPECT_NEAR(logged(run.steps(2).metrics[2], "max_attention_score") / kThreshold, 1, 1e-5);
}

TEST_P(Additions, QkClipBringsLatentAttentionToTheThresholdAndLeavesItsValuesAlone) {
  TestRun run(config_for("model: {name: deepseek_v3, dim: 32, n_layers: 1, vocab_size: 67, n_mtp_layers: 0}",
                         device_name(), {"optimizer.lr=0", "optimizer.qk_clip.threshold=0.001"}),
              {.data = std::make_shared<OneSequence>()});
  const Named start = run.weights();
  EXPECT_GT(logged(run.steps(2).metrics[0], "max_attention_score"), 0.002);
  EXPECT_NEAR(logged(run.metrics[1], "max_attention_score") / 0.001, 1, 1e-4);
  for (const auto& [name, moved] : difference(run.weights(), start)) {
    const bool makes_scores = name.find(".wq_b") != std::string::npos || name.find(".wq.") != std::string::npos;
    EXPECT_EQ(moved.any().item<bool>(), makes_scores || name.ends_with("wkv_b.weight")) << name;
    if (name.ends_with("wkv_b.weight")) {
      EXPECT_FALSE(moved[-1].any().item<bool>());
    }
  }
}

TEST_P(Additions, TheAverageStartsAsACopyAndIsBlendedWithTheWeights) {
  TestRun run(tiny_config(device_name(), {"optimizer.lr=0.03", "optimizer.ema.horizon=4", "optimizer.ema.start_step=3",
                                          "optimizer.ema.share=0.6", "optimizer.ema.exclude=embedding"}));
  run.steps(2);
  EXPECT_TRUE(all_close(evaluated_weights(run), run.weights(), 0));
  Named average = run.steps(1).weights();
  for (int step = 0; step < 3; ++step) {
    for (const auto& [name, weight] : run.steps(1).weights()) average[name] = 0.75 * average[name] + 0.25 * weight;
  }
  Named expected = run.weights();
  for (auto& [name, weight] : expected) {
    if (name != "tok_embeddings.weight") weight = 0.4 * weight + 0.6 * average[name];
  }
  EXPECT_TRUE(all_close(evaluated_weights(run), expected, 1e-6));
}

TEST(Average, ARunMayTakeItUpOrGiveItUpAtAResume) {
  const TempDir folder;
  const Strings saving{"checkpoint.enable=true", "checkpoint.folder=" + folder.path().string()};
  TestRun(tiny_config("cpu", saving)).steps(2).trainer->finish();
  {
    TestRun run(tiny_config("cpu", saving + Strings{"optimizer.ema.horizon=2"}));
    EXPECT_TRUE(mentions(run.log->text, {"average starts afresh"}));
    const Named first = run.steps(1).weights();
    Named expected = run.steps(1).weights();
    for (auto& [name, weight] : expected) weight = (weight + first.at(name)) / 2;
    EXPECT_TRUE(all_close(evaluated_weights(run), expected, 1e-6));
    run.trainer->finish();
  }
  EXPECT_TRUE(all_close(TestRun(tiny_config("cpu", saving)).steps(1).weights(),
                        TestRun(tiny_config("cpu")).steps(5).weights(), 0));
}

TEST(Average, StartsAgainIfAResumePutsItsStartOff) {
  const TempDir folder;
  const Strings saving{"checkpoint.enable=true", "checkpoint.folder=" + folder.path().string(),
                       "optimizer.ema.horizon=9"};
  TestRun(tiny_config("cpu", saving)).steps(2).trainer->finish();
  TestRun run(tiny_config("cpu", saving + Strings{"optimizer.ema.start_step=4"}));
  run.steps(2);
  EXPECT_TRUE(all_close(evaluated_weights(run), run.weights(), 0));
}

TEST_P(Additions, ScheduleFreeEvaluatesTheMeanOfItsIteratesWhateverBeta1Does) {
  const TestRun run(
      tiny_config(device_name(), {"optimizer.name=schedule_free", "optimizer.beta1=[[1, 0.9], [4, 0.3]]"}));
  Named means;
  for (int step = 1; step <= 4; ++step) {
    injected_step(run, step);
    const Named state = run.optimizer_state();
    for (const auto& [name, y] : run.weights())
      means[name] = state.at(name + "/state0") / 4 + (step == 1 ? 0 * y : means[name]);
  }
  EXPECT_TRUE(all_close(evaluated_weights(run), means, 1e-6));
}

TEST_P(Additions, SoapsBasesStayOrthogonalOnGradientsOfRankOneInBf16) {
  const TestRun run(
      tiny_config(device_name(), {"optimizer.name=soap", "optimizer.precondition_frequency=1", "model.n_layers=1",
                                  "model.ffn_dim=1024", "training.mixed_precision_param=bfloat16"}));
  for (Parameter* parameter : run.trainer->model().parameters()) {
    const Tensor g = injected_gradient(*parameter, 1);
    parameter->grad.assign(g.dim() == 2 ? g.select(1, 0).outer(g[0]) : g);
    parameter->has_grad = true;
  }
  for (int step = 1; step <= 2; ++step) plain_step(run.trainer->optimizer(), device(), step);
  const Tensor basis = run.optimizer_state().at("layers.0.feed_forward.w1.weight/left_basis");
  EXPECT_TRUE(is_close(basis.t().mm(basis), at::eye(1024), 1e-5));
  EXPECT_LT(basis[0][0].abs().item<double>(), 0.9);
}

// With the momentum kept unrotated, and Householder's QR.
TEST_P(Additions, SoapFromTheIdentityIsAdamInBasesThatADampedIterationTurns) {
  const TestRun run(
      tiny_config(device_name(), {"optimizer.name=soap", "optimizer.precondition_frequency=2", "optimizer.lr=0.01",
                                  "optimizer.weight_decay=3", "optimizer.max_precondition_dim=60"}));
  const Named start = run.weights();
  for (int step = 1; step <= 6; ++step) injected_step(run, step);
  for (const Parameter* parameter : run.trainer->model().parameters()) {
    if (parameter->role != Role::kMatrix) continue;
    Tensor p = start.at(parameter->name).to(at::kDouble);
    std::array bases{at::eye(p.size(0), at::kDouble), at::eye(p.size(1), at::kDouble)};
    std::array factors{0 * bases[0], 0 * bases[1]};
    Tensor mean = at::zeros_like(p);
    Tensor square = at::zeros_like(p);
    for (int t = 1; t <= 6; ++t) {
      const Tensor g = injected_gradient(*parameter, t).to(at::kDouble);
      const auto rotated = [&](const Tensor& x) { return bases[0].t().mm(x).mm(bases[1]); };
      mean = 0.95 * mean + 0.05 * g;
      square = 0.95 * square + 0.05 * rotated(g).square();
      const Tensor u =
          bases[0].mm(rotated(mean) / (square.sqrt() + 1e-8)).mm(bases[1].t()) / std::sqrt(1 - std::pow(0.95, t));
      p = (1 - 0.01 * 3) * (p - 0.01 * u);
      for (const int side : {0, 1}) {
        Tensor& factor = factors.at(side);
        Tensor& basis = bases.at(side);
        factor = 0.95 * factor + 0.05 * (side == 0 ? g.mm(g.t()) : g.t().mm(g));
        if (t % 2 == 1 && factor.size(0) <= 60)
          basis = std::get<0>(at::linalg_qr(factor.mm(basis) + 0.1 * factor.diagonal().mean() * basis));
      }
    }
    const Tensor& first = start.at(parameter->name);
    EXPECT_TRUE(is_close(run.weights().at(parameter->name) - first, p - first, 1e-4)) << parameter->name;
  }
}

}  // namespace
}  // namespace rhea::test
