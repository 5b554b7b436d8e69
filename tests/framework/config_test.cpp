#include "support/training.h"

namespace rhea::test {
namespace {

Options parse(const std::string& yaml) { return Options(Config::from_yaml(yaml, "run.yaml")); }
Options parse_arguments(const Strings& arguments) { return Options(Config::from_arguments(arguments)); }

testing::AssertionResult refuses(const std::string& yaml, const Strings& parts) {
  return throws([&] { parse(yaml); }, parts);
}

std::string repeated(const std::string& text, int times) { return join(Strings(times, text), ""); }

TEST(Config, UnknownKeysGetTheirLineAndASuggestion) {
  EXPECT_TRUE(refuses("optimizer:\n  lr: 1\n  weight_decy: 0\n",
                      {"run.yaml:3", "optimizer.weight_decy", "Did you mean \"weight_decay\"?", "With name: adamw"}));
  EXPECT_TRUE(refuses("trainig:\n  steps: 1\n", {"run.yaml:1", "Did you mean \"training\"?"}));
  EXPECT_TRUE(refuses("training:\nsteps: 1\n", {"run.yaml:2", "in the section \"training\""}));
  EXPECT_TRUE(throws([] { parse_arguments({"optimizer.lrr=1e-3"}); }, {"command line", "optimizer.lrr", "\"lr\""}));
}

TEST(Config, RepeatedKeysAreRefused) {
  EXPECT_TRUE(refuses("optimizer:\n  lr: 1\n  lr: 2\n", {"run.yaml:3", "\"optimizer.lr\"", "run.yaml:2"}));
  EXPECT_TRUE(refuses("job: {}\ndebug: {}\njob: {}\n", {"run.yaml:3", "repeated key \"job\""}));
}

TEST(Config, WrongTypesAndRangesAreRefused) {
  EXPECT_TRUE(refuses("training:\n  steps: many\n", {"run.yaml:2", "training.steps must be an integer", "\"many\""}));
  EXPECT_TRUE(refuses("training: {steps: 2.5}", {"must be an integer"}));
  EXPECT_TRUE(refuses("training: {steps: 99999999999999999999}", {"must be an integer"}));
  EXPECT_TRUE(refuses("training: {steps: }", {"but is empty"}));
  EXPECT_TRUE(refuses("training: 5", {"must be a section"}));
  EXPECT_TRUE(refuses("optimizer: {lr: nan}", {"must be a number"}));
  EXPECT_TRUE(refuses("optimizer:\n  lr: 0,001", {"must be a number"}));
  EXPECT_TRUE(refuses("optimizer:\n\n  beta1: 1\n", {"run.yaml:3", "must be below 1, but is 1"}));
  EXPECT_TRUE(refuses("optimizer: {name: adamv}", {"Did you mean \"adamw\"?"}));
  EXPECT_TRUE(refuses("model: {n_heads: 7}", {"run.yaml:1", "256", "7"}));
  EXPECT_TRUE(refuses("model: {n_kv_heads: 3}", {"must divide n_heads 16"}));
  EXPECT_TRUE(refuses("model: {head_dim: 258}", {"at most 256"}));
  EXPECT_TRUE(refuses("job:\n\tdevice: cpu\n", {"run.yaml:2"}));
  EXPECT_TRUE(refuses("job:\n  description: \"my run\ndebug: {seed: 1}\n", {"never closed"}));
  EXPECT_TRUE(refuses("{job: {}},\n", {"stray comma"}));
  EXPECT_TRUE(refuses("# note\rtraining:\r  steps: -5\r", {"run.yaml:3", "at least 1"}));
  EXPECT_TRUE(refuses("job: {}\n---\ndebug: {}\n", {"second YAML document"}));
}

TEST(Config, FilesAsPeopleSaveThem) {
  const Options options = parse(
      "\xEF\xBB\xBF---\r\noptimizer:\r\n  name: AdamW  # usual\r\n  lr: 3e-4\r\ntraining:\r\n  steps: 10_000\r\n"
      "  seq_len: 1e3\r\n  shuffle: No\r\ncompile: {cuda_graph: Off}\r\ndebug:\r\n");
  EXPECT_EQ(options.optimizer.main().name, "adamw");
  EXPECT_EQ(options.optimizer.main().step.lr, 3e-4);
  EXPECT_EQ(options.training.steps, 10'000);
  EXPECT_EQ(options.training.seq_len, 1000);
  EXPECT_FALSE(options.training.data.shuffle);
  EXPECT_EQ(options.compile.cuda_graph, Toggle::kOff);
}

TEST(Config, MergeKeysYieldToOwnKeysAndToEarlierMerges) {
  const Options options = parse(
      "base: &base {steps: 7, seq_len: 8}\nmore: &more {seq_len: 9, max_norm: 3, local_batch_size: &n 2}\n"
      "training:\n  steps: 5\n  <<: [*base, *more]\ndebug: {seed: *n}\n");
  EXPECT_EQ(options.training.steps, 5);
  EXPECT_EQ(options.training.seq_len, 8);
  EXPECT_EQ(options.training.max_norm, 3);
  EXPECT_EQ(options.debug.seed, 2);
  EXPECT_TRUE(refuses("base: &base {stepz: 7}\ntraining: {<<: *base}\n", {"run.yaml:1", "training.stepz"}));
  EXPECT_TRUE(refuses("trainin: &unused {steps: 7}\n", {"unknown key"}));
}

TEST(Config, OversizedAndEndlessConfigsAreRefused) {
  EXPECT_TRUE(refuses(repeated("# padding\n", 200'000), {"at most 1.00 MiB"}));
  EXPECT_TRUE(refuses("job: " + repeated("[", 200'000), {"run.yaml:1"}));
  EXPECT_TRUE(refuses("job: " + repeated("{a: ", 100) + repeated("}", 100), {"nested"}));
  EXPECT_TRUE(refuses("job: &loop {device: *loop}", {"contains it"}));
  std::string bomb = "a0: &a0 [x, x, x, x]\n";
  for (int i = 1; i < 20; ++i) bomb += str("a", i, ": &a", i, " [", repeated(str("*a", i - 1, ", "), 9), "x]\n");
  EXPECT_TRUE(refuses(bomb, {"too large"}));
  EXPECT_TRUE(throws([] { Config::from_file("/dev/zero"); }, {"at most"}));
  EXPECT_TRUE(throws([] { Config::from_file("missing.yaml"); }, {"missing.yaml", "No such file"}));
}

TEST(Config, OverridesInEveryForm) {
  const TempDir folder;
  const Options options = parse_arguments(
      {"--training.steps=3", "--job.config-file", folder.write("a.yaml", "training: {steps: 9, seq_len: 5}"),
       "--training.local-batch-size", "2", "--training.global_batch_size", "-1", "--debug.deterministic",
       "--job.description=a: [b], #{} $x", "--training.dataset_path", "/a,b.txt", "/c d.txt", "--compile.passes=[]",
       "--training.steps=4"});
  EXPECT_EQ(options.training.steps, 4);
  EXPECT_EQ(options.training.seq_len, 5);
  EXPECT_EQ(options.training.local_batch_size, 2);
  EXPECT_TRUE(options.debug.deterministic);
  EXPECT_EQ(options.job.description, "a: [b], #{} $x");
  EXPECT_EQ(options.training.data.parts.at(0).paths, (Strings{"/a,b.txt", "/c d.txt"}));
  EXPECT_FALSE(options.compile.buckets_blocks());
  EXPECT_EQ(parse(options.resolved).resolved, options.resolved);
  EXPECT_TRUE(throws([] { parse_arguments({"--training.steps"}); }, {"training.steps", "empty"}));
  EXPECT_TRUE(throws([] { parse_arguments({"run.yaml"}); }, {"--job.config_file"}));
}

TEST(Config, TheSavedConfigReproducesARunWithOverridesAndPluginKeys) {
  for (const Config& config :
       {tiny_config("cpu", {"model.n_layers=4", "optimizer.beta2=0.987", "job.description=null"}),
        probe_config("cpu", {"model.width=6"})}) {
    TestRun first(config);
    TestRun second(Config::from_file(first.folder.path() / "config.yaml"));
    const Named weights = first.steps(2).weights();
    EXPECT_TRUE(weights.contains("layers.3.ffn_norm.weight") || weights.at("spare").numel() == 6);
    EXPECT_TRUE(all_close(second.steps(2).weights(), weights, 0));
  }
}

TEST(Config, EveryShippedConfigIsValid) {
  int count = 0;
  for (const auto& entry : fs::recursive_directory_iterator(source_dir() / "train_configs")) {
    if (entry.is_directory()) continue;
    EXPECT_NO_THROW(Options(Config::from_file(entry.path()))) << entry.path();
    ++count;
  }
  EXPECT_GE(count, 8);
}

TEST(Config, ANameCannotBeRegisteredTwice) {
  EXPECT_TRUE(throws([] { model_registry().add("Probe", nullptr); }, {"Probe", "already in use"}));
}

}  // namespace
}  // namespace rhea::test
