// What a user does about a loss spike: see a step's documents, skip its data, or let a rule skip the update.
#include "rhea/framework/base/json.h"
#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

/// Gives, as its sample n, the sample to_sample(n) of the tests' random tokens.
struct RenumberedSource final : DataSource {
  void read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const override {
    random->read(to_sample(sample), tokens, labels);
  }
  std::shared_ptr<DataSource> random = open_data({.kind = DataOptions::Kind::kRandom}, 0, 67, 0);
  std::function<int64_t(int64_t)> to_sample;
};

TEST(SkippedData, IsPassedOverOnceWhereverTheRunResumes) {
  const auto without = std::make_shared<RenumberedSource>();
  without->to_sample = [](int64_t sample) { return sample < 8 ? sample : sample + 12; };
  const Named expected = TestRun(tiny_config("cpu"), {.data = without}).steps(5).weights();
  const std::string skip = "training.skip_data=[{first: 3, last: 5}]";
  TestRun first(tiny_config("cpu", {skip, "checkpoint.enable=true", "checkpoint.interval=1"}));
  EXPECT_TRUE(all_close(first.steps(5).weights(), expected, 0));
  EXPECT_TRUE(mentions(first.log->text, {"Step 3 passes over 12 sequences"}));
  first.trainer->finish();
  const auto from = [&](int step) {
    return Strings{str("checkpoint.initial_load_path=", first.folder.path().string(), "/checkpoint/step-", step),
                   "checkpoint.initial_load_model_only=false"};
  };
  for (const int step : {2, 3})
    EXPECT_TRUE(
        all_close(TestRun(tiny_config("cpu", from(step) + Strings{skip})).steps(5 - step).weights(), expected, 0));
  EXPECT_TRUE(throws([&] { TestRun(tiny_config("cpu", from(2) + Strings{"training.skip_data=[{first: 2}]"})); },
                     {"skip_data", "checkpoint.load_step"}));
}

ON_EACH_DEVICE(Spikes);

TEST_P(Spikes, AreSkippedInTheGraphUntilTheyAreTheNewLevel) {
  const Tensor factor = at::ones({1}, device());
  const ProbeHook hook([&](const Tensor& hidden, Weight& /*spare*/) { return scale_gradient(hidden, factor); });
  const Strings guarded{"training.spike_factor=5",
                        "training.spike_window=10",
                        "training.steps=60",
                        "grad_scaler.enable=true",
                        "grad_scaler.max_consecutive_skips=3",
                        "checkpoint.enable=true"};
  TestRun run(probe_config(device_name(), guarded));
  double level = 0;
  int64_t spikes = 0;
  for (int step = 1; step <= 45; ++step) {
    factor.fill_(step == 3 || step == 20 || step >= 25 ? 200 : 1);
    const Named weights = run.weights();
    const Named state = run.optimizer_state();
    const StepMetrics& m = run.steps(1).metrics.back();
    const bool is_spike = step > 10 && std::log(m.grad_norm) > level + std::log(5);
    level += (std::log(m.grad_norm) - level) / std::min(step, 10);
    spikes += is_spike ? 1 : 0;
    EXPECT_EQ(m.spikes, spikes) << step;
    EXPECT_TRUE((step != 20 && step != 25) || is_spike);
    EXPECT_EQ(static_cast<bool>(all_close(run.weights(), weights, 0)), is_spike) << step;
    EXPECT_EQ(static_cast<bool>(all_close(run.optimizer_state(), state, 0)), is_spike) << step;
    EXPECT_EQ(m.loss_scale, 65536);
  }
  EXPECT_EQ(run.metrics[40].spikes, spikes);
  EXPECT_EQ(run.trainer->is_captured(), on_gpu());
  EXPECT_TRUE(mentions(run.log->text, {"spikes 1"}));

  run.trainer->finish();
  const Strings resuming{"checkpoint.initial_load_path=" + run.folder.path().string(),
                         "checkpoint.initial_load_model_only=false"};
  factor.fill_(1e5);
  EXPECT_EQ(TestRun(probe_config(device_name(), guarded + resuming)).steps(1).metrics.back().spikes, spikes + 1);
}

// The run goes on with another batch size and seed, so the steps on both sides of its checkpoint need their own
// options.
TEST(StepData, IsWhatTheModelWasGivenBeforeAndAfterAResume) {
  const TempDir dir;
  std::string numbers;
  for (int i = 100; i < 300; ++i) numbers += str(i, i % 3 == 0 ? ";" : " ");
  const std::string mixture = str("[{path: ", dir.write("a.txt", numbers),
                                  ", weight: 2}, {path: ", dir.write("b.txt", "<\n" + numbers.substr(300)), "}]");
  struct Watcher final : DataSource {
    void read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const override {
      inner->read(sample, tokens, labels);
      seen[sample] = std::string(tokens.begin(), tokens.end());
    }
    std::vector<DataBookmark> bookmarks(int64_t sample) const override { return inner->bookmarks(sample); }
    void seek(int64_t sample, std::span<const DataBookmark> places) override { inner->seek(sample, places); }
    std::shared_ptr<DataSource> inner;
    mutable std::map<int64_t, std::string> seen;
  };
  std::map<int, Strings> expected;
  int step = 0;
  for (const int batch : {2, 3}) {
    Config config = tiny_config(
        "cpu", {"training.dataset=files", "training.dataset_path=" + mixture, "training.document_separator=59",
                "training.skip_data=[{first: 2}, {first: 6}]", str("training.local_batch_size=", batch),
                str("training.global_batch_size=", batch), str("debug.seed=", batch)});
    config.set("job.dump_folder", dir.path() / "run").set("checkpoint.enable", "true");
    const auto watcher = std::make_shared<Watcher>();
    watcher->inner = open_data(Options(config).training.data, 12, 67, batch);
    const auto log = std::make_shared<Messages>();
    std::map<int, int64_t> ends;
    {
      Trainer trainer(config, {.logger = log, .data = watcher});
      for (int i = 0; i < 4; ++i) {
        trainer.step();
        ends[++step] = trainer.metrics().samples;
      }
      if (batch == 2) trainer.finish();
    }
    for (const auto& [taken, end] : ends) {
      for (int64_t sample = end - batch; sample < end; ++sample) expected[taken].push_back(watcher->seen.at(sample));
    }
    EXPECT_TRUE(mentions(log->text, {"  epochs 0.0"}));
  }
  for (const int shown : {1, 3, 7}) {
    Process command({rhea_program(), "data", str("--job.config_file=", (dir.path() / "run/config.yaml").string()),
                     str("--step=", shown)});
    ASSERT_EQ(command.wait(), 0) << command.output();
    Strings sequences;
    for (const std::string& line : split(command.output(), '\n')) {
      if (line.starts_with("Step ")) sequences.emplace_back();
      if (!line.starts_with("  /")) continue;
      const std::string text = Json::parse(line.substr(line.find(": ") + 2));
      const std::string file = read_file(line.substr(2, line.find(", tokens ") - 2));
      EXPECT_EQ(file.substr(std::stoi(line.substr(line.find(", tokens ") + 9)), text.size()), text);
      EXPECT_GE(text.find(';'), text.size() - 1);
      sequences.back() += text;
    }
    EXPECT_EQ(sequences, expected[shown]) << command.output();
  }
}

}  // namespace
}  // namespace rhea::test
