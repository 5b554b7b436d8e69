#include "support/process.h"

namespace rhea::test {
namespace {

Strings debug_run(const TempDir& folder) {
  return {rhea_program(),
          "train",
          str("--job.config_file=", (source_dir() / "train_configs/llama_debug.yaml").string()),
          "--job.dump_folder",
          folder.path(),
          "--training.steps=3"};
}

TEST(Program, TrainsTheDefaultConfigAndKeepsAnEarlierRunsFiles) {
  const TempDir folder;
  folder.write("metrics.jsonl", "earlier");
  Process run(debug_run(folder) + Strings{"--job.description={} %s"});
  ASSERT_EQ(run.wait(), 0) << run.output();
  EXPECT_TRUE(mentions(run.output(), {"{} %s", "step 3/3", "loss", "grad_norm", "tokens/s", "mfu", "GiB", "left"}));
  const auto lines = read_metrics(folder.path());
  ASSERT_EQ(lines.size(), 3);
  for (const char* key :
       {"step", "loss", "grad_norm", "lr", "loss_scale", "skipped", "tokens", "step_ms", "tokens_per_s", "peak_gib"}) {
    EXPECT_TRUE(lines[2][key].is_number()) << key;
  }
  EXPECT_TRUE(lines[2].contains("mfu"));
  EXPECT_LT(lines[2]["loss"], lines[0]["loss"]);
  EXPECT_EQ(read_file(folder.path() / "previous/1/metrics.jsonl"), "earlier");
}

TEST(Program, WritesATraceThatNamesBlocksAndKernels) {
  const TempDir folder;
  Process run(debug_run(folder) +
              Strings{"--profiling.enable_profiling", "--profiling.profile_freq=3", "--compile.cuda_graph=false"});
  ASSERT_EQ(run.wait(), 0) << run.output();
  const auto trace = nlohmann::json::parse(read_file(folder.path() / "profile/step-3/rank-0.json"));
  EXPECT_TRUE(
      mentions(trace["traceEvents"].dump(), {"layers.5", "rhea::activate_backward", "Mlp::with_fused_units backward"}));
}

TEST(Program, BadInputExitsWithTwoAndWritesNothing) {
  const TempDir folder;
  const std::vector<std::pair<Strings, std::string>> cases{
      {debug_run(folder) + Strings{"--optimizer.lrr=1"}, "Did you mean \"lr\"?"},
      {debug_run(folder) + Strings{"--training.dataset_path=/missing"}, "/missing"},
      {debug_run(folder) + Strings{"--training.global_batch_size=6"}, "must be a multiple"},
      {debug_run(folder) + Strings{"--job.dump_folder=/dev/null/x"}, "job.dump_folder"},
      {Strings{"CUDA_VISIBLE_DEVICES=", "RHEA_DEVICE=cuda"} + debug_run(folder), "job.device is cuda"},
      {{rhea_program(), "trian"}, "Did you mean \"train\"?"}};
  for (const auto& [command, message] : cases) {
    Process run(command);
    EXPECT_EQ(run.wait(), 2) << run.output();
    EXPECT_TRUE(mentions(run.output(), {message}));
  }
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

TEST(Program, HelpAndTheReferencePageComeFromTheOptions) {
  Process help({rhea_program(), "train", "--help"});
  EXPECT_EQ(help.wait(), 0);
  EXPECT_TRUE(mentions(help.output(), {"--optimizer.beta1", "at least 0, below 1"}));
  Process page({rhea_program(), "options"});
  EXPECT_EQ(page.wait(), 0);
  EXPECT_EQ(page.output(), read_file(source_dir() / "docs/options.md")) << "run: build/rhea options > docs/options.md";
}

}  // namespace
}  // namespace rhea::test
