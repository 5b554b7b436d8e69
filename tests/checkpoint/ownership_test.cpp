// A run's folder belongs to that run, and the run keeps what it has earned.
#include <sys/wait.h>

#include <fstream>

#include "rhea/framework/base/folder_lock.h"
#include "rhea/framework/checkpoint/reader.h"
#include "rhea/framework/inference/trained_model.h"
#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

CheckpointReader found_checkpoint(const Options& options) {
  std::optional<CheckpointReader> found = find_checkpoint(options);
  if (!found) throw Error("there is no checkpoint");
  return *std::move(found);
}

class RunsFolder : public testing::Test {
 protected:
  Config config(const Strings& overrides) const {
    return tiny_config("cpu", Strings{"checkpoint.enable=true", "training.steps=4"} + overrides)
        .set("job.dump_folder", dir.path());
  }
  std::unique_ptr<Trainer> open(const Strings& overrides) const {
    return std::make_unique<Trainer>(config(overrides), TrainerParts{.logger = log});
  }
  StepMetrics train(const Strings& overrides = {}) const {
    const auto trainer = open(overrides);
    trainer->train();
    return trainer->metrics();
  }
  Shape steps(const std::string& folder = "checkpoint") const { return CheckpointFolder(dir.path() / folder).steps(); }

  TempDir dir;
  std::shared_ptr<Messages> log = std::make_shared<Messages>();
};

struct Stopper final : Callback {
  explicit Stopper(int64_t last) : step(last) {}
  void after_step(Trainer& trainer) override {
    if (trainer.steps_taken() == step) trainer.request_stop();
  }
  int64_t step;
};

TEST_F(RunsFolder, AnotherRunIsRefusedAndChangesNothing) {
  train();
  const std::string before = read_file(dir.path() / "config.yaml") + read_file(dir.path() / "metrics.jsonl");
  const std::string longer = "training.steps=6";
  for (const auto& [change, words] : std::map<std::string, Strings>{
           {"model.rope_theta=10", {"another model", "model.rope_theta: 500000 -> 10", "allow_changes: [rope_theta]"}},
           {"model.rope_scaling.factor=2", {"allow_changes: [rope_scaling.factor]"}},
           {"checkpoint.initial_load_path=" + dir.path().string(), {"other weights", "job.dump_folder"}},
           {"checkpoint.enable=false", {"set checkpoint.enable", "job.dump_folder"}},
           {"checkpoint.enable=auto", {"set checkpoint.enable"}}}) {
    EXPECT_TRUE(throws([&] { open({longer, change, "checkpoint.allow_changes=norm_eps"}); }, words));
  }
  EXPECT_EQ(read_file(dir.path() / "config.yaml") + read_file(dir.path() / "metrics.jsonl"), before);
  EXPECT_EQ(steps(), Shape{4});

  const TempDir other;
  const Strings tuning{"checkpoint.initial_load_path=" + dir.path().string(), "model.rope_theta=10"};
  EXPECT_TRUE(throws([&] { TestRun(tiny_config("cpu", tuning)); }, {"allow_changes: [rope_theta]"}));
  EXPECT_EQ(train({longer, "model.rope_scaling.factor=2", "checkpoint.allow_changes=rope_scaling"}).step, 6);
}

TEST_F(RunsFolder, NoLaterConfigRemovesAMilestoneOrTheStartOfAChange) {
  const Strings pruning{"checkpoint.interval=1", "checkpoint.keep_latest_k=1", "training.steps=9"};
  const auto go_on = [&](int count, const Strings& more) {
    const auto trainer = open(pruning + more);
    for (int i = 0; i < count; ++i) trainer->step();
  };
  go_on(5, {"checkpoint.keep_every=2"});
  fs::remove(dir.path() / "checkpoint/step-2/keep");  // Earlier releases left no mark.
  go_on(2, {"metrics.log_freq=3"});
  EXPECT_EQ(steps(), (Shape{2, 4, 7}));
  go_on(2, {"optimizer.lr=0.125"});
  EXPECT_EQ(steps(), (Shape{2, 4, 7, 9}));
}

TEST_F(RunsFolder, WhatADefaultRunLeftMovesOnlyWhenAnotherTakesAStep) {
  train({"checkpoint.enable=auto", "checkpoint.last_save_in_hf=true"});
  open({"checkpoint.enable=auto"});
  EXPECT_TRUE(throws([&] { open({"checkpoint.load_step=4", "training.steps=6"}); }, {"only the model"}));
  EXPECT_EQ(steps(), Shape{4});
  EXPECT_TRUE(fs::exists(dir.path() / "finished") && fs::exists(dir.path() / "hf"));
  train({"checkpoint.enable=auto", "model.n_layers=1"});
  EXPECT_FALSE(fs::exists(dir.path() / "hf"));
  EXPECT_TRUE(fs::exists(dir.path() / "previous/1/hf/config.json"));
}

TEST_F(RunsFolder, AnotherCheckpointFolderIsNoWayAroundTheRun) {
  train({"checkpoint.enable=auto"});
  train({"checkpoint.folder=other", "training.steps=2"});
  EXPECT_EQ(found_checkpoint(Options(config({}))).folder(), dir.path() / "other/step-2");
  EXPECT_TRUE(throws([&] { open({"checkpoint.folder=third"}); }, {"keep its checkpoint.folder"}));
}

TEST(CheckpointOptions, AnIntervalMeansCheckpointsEvenIfItIsTheDefault) {
  EXPECT_TRUE(Options(Config().set("checkpoint.interval", 500)).checkpoint.resumes());
  EXPECT_FALSE(Options(Config::from_yaml(Options(Config()).resolved)).checkpoint.resumes());
}

TEST_F(RunsFolder, ByDefaultARunLeavesItsWeightsAndCanBeRunAgain) {
  const Strings by_default{"checkpoint.enable=auto"};
  const auto saved_head = [&] {
    const Tensor head = at::empty({67, 40});
    found_checkpoint(Options(config(by_default))).read("model/output.weight", Box::whole({67, 40}), head);
    return head;
  };
  const Tensor expected = TestRun(tiny_config("cpu", {"training.steps=4"})).steps(4).weights().at("output.weight");
  for (int launch = 0; launch < 2; ++launch) {
    EXPECT_EQ(open(by_default)->steps_taken(), 0);
    train(by_default);
    EXPECT_TRUE(at::equal(saved_head(), expected));
  }
  EXPECT_EQ(steps("checkpoint/superseded/1"), Shape{4});
  EXPECT_FALSE(open_checkpoint_at(dir.path(), "").holds(kOptimizerPrefix));

  train({"checkpoint.enable=false", "model.n_layers=1"});
  EXPECT_EQ(steps(), Shape{});
  EXPECT_EQ(steps("checkpoint/superseded/2"), Shape{4});

  {  // A stop leaves enough to go on from.
    const auto stopped = open(by_default);
    stopped->add(std::make_shared<Stopper>(1));
    stopped->train();
  }
  EXPECT_EQ(open({})->steps_taken(), 3);
  train();
  EXPECT_TRUE(at::equal(saved_head(), expected));
  EXPECT_TRUE(Options(config(by_default + Strings{"checkpoint.interval=7"})).checkpoint.resumes());
}

TEST_F(RunsFolder, AStopLosesNoValidationAndAFinishedRunGivesItsResults) {
  const Strings validating{"validation.enable=true",
                           "validation.dataset=random",
                           "validation.steps=2",
                           "validation.freq=2",
                           "metrics.log_freq=100",
                           "optimizer.ema.horizon=3",
                           "checkpoint.last_save_model_only=true"};
  for (const int step : {1, 3}) {  // The validation of the next step is cut short.
    const auto trainer = open(validating);
    trainer->add(std::make_shared<Stopper>(step));
    trainer->train();
    EXPECT_EQ(trainer->steps_taken(), step + 1);
    EXPECT_FALSE(read_metrics(dir.path()).back().contains("val_loss"));
    EXPECT_FALSE(fs::exists(dir.path() / "finished"));
  }
  train(validating);
  EXPECT_TRUE(fs::exists(dir.path() / "finished"));

  TestRun unbroken(tiny_config("cpu", validating + Strings{"training.steps=4"}));
  const std::vector<StepMetrics>& expected = unbroken.steps(4).metrics;
  const auto lines = read_metrics(dir.path());
  ASSERT_EQ(lines.size(), 3);
  for (const int line : {1, 2}) {
    EXPECT_EQ(lines[line]["loss"], expected[line].loss);
    EXPECT_EQ(lines[line]["val_loss"], expected[line].extra.at(0).second);
  }
  const StepMetrics again = train(validating);
  EXPECT_EQ(std::tie(again.step, again.loss, again.extra),
            std::tie(expected[2].step, expected[2].loss, expected[2].extra));
}

TEST_F(RunsFolder, ARunThatEndsOnStepsThatAreNotFiniteIsNotFinished) {
  for (int launch = 0; launch < 2; ++launch) {
    EXPECT_TRUE(
        throws<Error>([&] { train({"optimizer.lr=1e9", "training.steps=8"}); }, {"not finite", "up to step 8"}));
    EXPECT_FALSE(fs::exists(dir.path() / "finished"));
  }
}

TEST_F(RunsFolder, ReadersTakeTheCheckpointThatTrainingWouldAndOutlastItsPruning) {
  const Strings often{"checkpoint.interval=1"};
  train(often);
  train(often + Strings{"checkpoint.load_step=2", "training.steps=6"});
  Config from_file = Config::from_file(dir.path() / "config.yaml");
  auto reader = found_checkpoint(Options(from_file));
  EXPECT_EQ(reader.manifest().progress.step, 6);
  EXPECT_EQ(found_checkpoint(Options(from_file.set("checkpoint.load_step", 2))).manifest().progress.step, 2);

  fs::remove_all(dir.path() / "checkpoint/step-6");
  EXPECT_NO_THROW(reader.verify());
  Shape seen{5, 6};
  const auto stale_listing = [&] {
    const int64_t step = seen.back();
    seen.pop_back();
    return dir.path() / "checkpoint" / str("step-", step);
  };
  EXPECT_EQ(open_despite_pruning(stale_listing).manifest().progress.step, 5);
}

TEST(FolderLocks, HoldAgainstThisHostAndAreNotKeptByAForkedChild) {
  const TempDir dir;
  std::optional<FolderLock> lock(dir.path());
  EXPECT_TRUE(throws([&] { const FolderLock second(dir.path()); }, {"another job"}));
  const auto in_child = [](const std::function<void()>& action) {
    const pid_t child = fork();
    if (child == 0) {
      action();
      std::_Exit(0);
    }
    return child;
  };
  waitpid(in_child([&] { lock.reset(); }), nullptr, 0);
  EXPECT_TRUE(throws([&] { const FolderLock second(dir.path()); }, {"another job"}));

  const pid_t idler = in_child([] { pause(); });
  lock.reset();
  waitpid(in_child([&] { lock.emplace(dir.path()); }), nullptr, 0);  // It ends without unlocking.
  EXPECT_FALSE(fs::is_empty(dir.path()));
  EXPECT_NO_THROW(FolderLock(dir.path(), /*lease_seconds=*/3600));
  EXPECT_TRUE(fs::is_empty(dir.path()));
  kill(idler, SIGKILL);
  waitpid(idler, nullptr, 0);
}

TEST(FolderLocks, HoldAgainstAnotherHostWhileItRenewsThem) {
  const TempDir dir;
  const fs::path theirs = dir.write(".lock-elsewhere-1-1-1", "0");
  {
    const std::jthread host([&](const std::stop_token& stop) {
      for (int count = 0; !stop.stop_requested(); ++count) {
        std::ofstream(theirs) << count;
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
      }
    });
    EXPECT_TRUE(throws([&] { const FolderLock lock(dir.path(), 5); }, {"another job"}));
  }
  const FolderLock lock(dir.path(), 0.2);
  EXPECT_FALSE(fs::exists(theirs));

  const fs::path own = fs::directory_iterator(dir.path())->path();
  const std::string first = read_file(own);
  while (read_file(own) == first) std::this_thread::yield();
  fs::remove(own);  // As after a long suspension.
  const FolderLock successor(dir.path());
  EXPECT_TRUE(throws([&] { lock.confirm(); }, {"another job"}));
}

}  // namespace
}  // namespace rhea::test
