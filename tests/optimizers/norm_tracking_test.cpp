#include "rhea/framework/metrics/norms.h"
#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

/// The default norms, from a full SVD.
std::map<std::string, double> fresh_norms(const Tensor& matrix) {
  const Tensor a = matrix.to(at::kDouble);
  const Tensor values = at::linalg_svdvals(a);
  const auto m = static_cast<double>(a.size(0));
  const auto n = static_cast<double>(a.size(1));
  return {{"rms_to_rms", values[0].item<double>() * std::sqrt(n / m)},
          {"l1_to_rms", a.norm(2, 0).max().item<double>() / std::sqrt(m)},
          {"rms_to_inf", a.norm(2, 1).max().item<double>() * std::sqrt(n)},
          {"supremum", a.abs().max().item<double>()},
          {"condition_number", (values[0] / values[-1]).item<double>()}};
}

void expect_norms(const StepMetrics& metrics, const std::string& kind, const std::string& name, const Tensor& value,
                  double tolerance) {
  const std::map<std::string, double> logged(metrics.extra.begin(), metrics.extra.end());
  for (const auto& [norm, expected] : fresh_norms(name == "tok_embeddings.weight" ? value.t() : value)) {
    const std::string key = str("track_", kind, "_", norm, "/", name);
    EXPECT_NEAR(logged.at(key) / expected, 1, tolerance) << key << " at step " << metrics.step;
  }
}

ON_EACH_DEVICE(NormTracking);

TEST_P(NormTracking, ThreeHundredShardedStepsLogTheNormsOfTheWholeMatrices) {
  on_ranks(2, [&](const WorldPtr& world) {
    TestRun run(tiny_config(device_name(), {"model.n_layers=1", "training.steps=300", "metrics.log_norm_freq=5",
                                            "optimizer.name=scion", "optimizer.momentum=0.1"}),
                {.world = world});
    for (int step = 5; step <= 300; step += 5) {
      const StepMetrics metrics = run.steps(5).metrics.back();
      ASSERT_EQ(metrics.extra.size(), 20);
      for (const Parameter* p : run.trainer->model().parameters()) {
        if (p->role == Role::kEmbedding || p->role == Role::kHead)
          expect_norms(metrics, "param", p->name, p->master.gather().cpu(), 1e-5);
      }
      // Scion's row rules give these two updates a unit norm.
      const std::map<std::string, double> logged(metrics.extra.begin(), metrics.extra.end());
      EXPECT_NEAR(logged.at("track_update_l1_to_rms/tok_embeddings.weight") / metrics.lr, 1, 1e-4) << step;
      EXPECT_NEAR(logged.at("track_update_rms_to_inf/output.weight") / metrics.lr, 1, 1e-4) << step;
    }
    EXPECT_EQ(run.trainer->is_captured(), on_gpu());
  });
}

TEST_P(NormTracking, MeasuresTheUpdateWithoutDecayAndNeverChangesTraining) {
  for (const std::string name : {"adamw", "lion", "muon", "normuon", "dion2", "dion3", "scion", "unit_momentum"}) {
    SCOPED_TRACE(name);
    const Strings settings{"optimizer.name=" + name, "optimizer.weight_decay=0.5", "debug.deterministic=true",
                           "training.seq_len=48"};
    TestRun run(tiny_config(
        device_name(),
        settings + Strings{"metrics.log_norm_freq=2", "metrics.norm_parameters=[output, 'layers.1.*wq', ^norm]"}));
    const Named before = run.steps(3).weights();
    const Named after = run.steps(1).weights();
    const StepMetrics metrics = run.metrics.back();
    for (const std::string parameter : {"output.weight", "layers.1.attention.wq.weight", "norm.weight"}) {
      const auto as_matrix = [](const Tensor& x) { return x.dim() == 1 ? x.diag() : x; };
      const Tensor update =
          after.at(parameter).to(at::kDouble) - before.at(parameter).to(at::kDouble) * (1 - 0.5 * metrics.lr);
      expect_norms(metrics, "param", parameter, as_matrix(after.at(parameter)), 1e-5);
      const bool has_full_rank = update.dim() == 2 && !name.starts_with("dion");  // Else the condition number is noise.
      if (has_full_rank) expect_norms(metrics, "update", parameter, update, 1e-3);
      const std::map<std::string, double> logged(metrics.extra.begin(), metrics.extra.end());
      EXPECT_NEAR(logged.at("track_update_supremum/" + parameter) / update.abs().max().item<double>(), 1, 1e-3);
    }
    EXPECT_TRUE(run.metrics[2].extra.empty());
    EXPECT_TRUE(all_close(run.steps(2).weights(), TestRun(tiny_config(device_name(), settings)).steps(6).weights(), 0));
  }
}

TEST_P(NormTracking, ResolvesALargeConditionNumber) {
  const Tensor left = std::get<0>(at::linalg_qr(at::randn({3000, 32}, at::kDouble)));
  const Tensor right = std::get<0>(at::linalg_qr(at::randn({32, 32}, at::kDouble)));
  const Tensor matrix = (left * at::logspace(0, -5, 32, 10, at::kDouble)).mm(right).to(device(), at::kFloat);
  EXPECT_NEAR(matrix_norms(matrix, {"condition_number"})[0] / 1e5, 1, 1e-3);
  EXPECT_TRUE(std::isnan(matrix_norms(matrix * INFINITY, {"rms_to_rms"})[0]));
}

TEST(NormOptions, NamesAndPatternsAreChecked) {
  EXPECT_EQ(Options(tiny_config("cpu", {"metrics.norms_to_log=stable_rank,rms_to_l1"})).metrics.norms.norms,
            (Strings{"rms_to_inf", "stable_rank"}));
  EXPECT_TRUE(
      throws([] { TestRun(tiny_config("cpu", {"metrics.norms_to_log=supremun"})); }, {"Did you mean \"supremum\"?"}));
  EXPECT_TRUE(
      throws([] { TestRun(tiny_config("cpu", {"metrics.log_norm_freq=1", "metrics.norm_parameters=lm_head"})); },
             {"lm_head", "output.weight"}));
}

}  // namespace
}  // namespace rhea::test
