// Programs and checkpoints of earlier releases still give what they gave then. Their files are never edited.
#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

using nlohmann::json;

fs::path release() { return source_dir() / "tests/released/0.1.0"; }
std::string built(const std::string& name) { return build_dir() / ("released_" + name); }

void expect_recorded(const std::string& name, const json& actual) {
  const json recorded = json::parse(read_file(release() / "recorded.json")).at(name);
  for (const auto& [key, values] : recorded.items()) {
    ASSERT_EQ(actual.at(key).size(), values.size()) << key;
    for (size_t i = 0; i < values.size(); ++i)
      EXPECT_NEAR(actual[key][i].get<double>() / values[i].get<double>(), 1, 1e-4) << key << " " << i;
  }
}

TEST(Released, TheWideClientAloneShardedAndRecomputed) {
  for (const auto& [ranks, arguments] :
       {std::pair{1, Strings{}},
        {2, {"--activation_checkpoint.mode=full"}},
        {2,
         {"--parallelism.tensor_parallel_degree=2", "--activation_checkpoint.mode=selective",
          "--activation_checkpoint.selective_ac_option=op"}}}) {
    const TempDir folder;
    Process job(
        Strings{str("NGPU=", ranks), launch_script(), built("wide_client"), "--job.dump_folder", folder.path()} +
        arguments);
    ASSERT_EQ(job.wait(), 0) << job.output();
    expect_recorded("wide_client", json::parse(job.output().substr(job.output().find("{\""))));
  }
}

TEST(Released, TheEmbeddingExample) {
  const TempDir folder;
  Process job({"--chdir", folder.path(), "RHEA_DEVICE=cpu", built("embed")});
  ASSERT_EQ(job.wait(), 0) << job.output();
  const Strings words = split(job.output(), ' ');  // loss L after N steps; the head's norm is X
  const auto number = [&](size_t place) { return json::array({std::stod(words.at(place))}); };
  expect_recorded("embed", {{"loss", number(1)}, {"steps", number(3)}, {"norm", number(9)}});
}

TEST(Released, TheExamplePlugins) {
  for (const std::string rule : {"ademamix", "sinkhorn"}) {
    const TempDir folder;
    Process job({"NGPU=2", launch_script(), rhea_program(), "train", "--job.config_file", release() / "plugins.yaml",
                 "--job.dump_folder", folder.path(), "--optimizer.name", rule, "--job.plugins",
                 built("model_plugin.so"), built("optimizer_plugin.so")});
    ASSERT_EQ(job.wait(), 0) << job.output();
    json logged;
    for (const json& line : read_metrics(folder.path())) {
      for (const char* key : {"loss", "grad_norm"}) logged[key].push_back(line[key]);
    }
    expect_recorded(rule, logged);
  }
}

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
