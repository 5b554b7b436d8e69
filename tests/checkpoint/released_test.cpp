// Checkpoints of earlier releases go on as they did then. Their files are never edited.
#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

using nlohmann::json;

TEST(Released, CheckpointsOfEveryFormatResume) {
  for (const std::string kind : {"v1", "v1_experts", "v1_matrix_rule", "v1_mixture", "v2_average", "v2_bookmarks",
                                 "v2_float8_experts", "v2_float8_pipeline", "v2_soap_pipeline"}) {
    SCOPED_TRACE(kind);
    const fs::path folder = source_dir() / ("tests/data/checkpoint_" + kind);
    Config config = Config::from_file(folder / "config.yaml");
    config.set("checkpoint.enable", "false").set("checkpoint.initial_load_path", folder / "step-3");
    TestRun run(config.set("checkpoint.initial_load_model_only", "false"));
    run.steps(3);
    const auto expected = read_metrics(folder);
    for (int i = 0; i < 3; ++i) {
      const json& line = expected[3 + i];
      EXPECT_EQ(run.metrics[i].step, line["step"]);
      EXPECT_EQ(run.metrics[i].loss_scale, line["loss_scale"]);
      EXPECT_NEAR(run.metrics[i].loss, line["loss"], 1e-4);
      EXPECT_NEAR(run.metrics[i].grad_norm, line["grad_norm"], 1e-3);
      EXPECT_EQ(json(run.metrics[i].expert_load), line.value("expert_load", json::array()));
      for (const auto& [key, value] : run.metrics[i].extra) EXPECT_NEAR(value, line.at(key), 1e-4) << key;
    }
  }
}

}  // namespace
}  // namespace rhea::test
