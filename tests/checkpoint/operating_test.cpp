// What a long run needs from day to day: limits, milestones, and a look at its checkpoints.
#include <csignal>

#include "rhea/framework/base/watchdog.h"
#include "rhea/framework/checkpoint/folder.h"
#include "rhea/framework/checkpoint/safetensors.h"
#include "support/process.h"

namespace rhea::test {
namespace {

std::string output_of(const Strings& command, int status = 0) {
  Process process(command);
  EXPECT_EQ(process.wait(), status) << process.output();
  return process.output();
}

Strings with_checkpoints(const TempDir& folder, int steps) {
  return train_command(folder, "cpu", steps) + Strings{"--checkpoint.enable"};
}

Shape steps_in(const TempDir& folder) { return CheckpointFolder(folder.path() / "checkpoint").steps(); }

TEST(Operating, AMarkTellsAFinishedRunFromOneThatASignalOrTheTimeLimitStopped) {
  const TempDir folder;
  const fs::path mark = folder.path() / "finished";
  const Strings two_ranks{"NGPU=2", launch_script()};
  output_of(with_checkpoints(folder, 2));
  EXPECT_TRUE(fs::exists(mark));

  const Strings endless = two_ranks + with_checkpoints(folder, 1'000'000);
  EXPECT_TRUE(
      mentions(output_of(endless + Strings{"--job.time_limit_minutes=1e-6"}), {"time_limit_minutes has passed"}));
  EXPECT_FALSE(fs::exists(mark));
  const int64_t stopped = steps_in(folder).back();
  EXPECT_GT(stopped, 2);

  Process job(endless);
  ASSERT_TRUE(job.wait_for_output(str(" ", stopped + 3, "/1000000"))) << job.output();
  job.signal(SIGUSR1);
  EXPECT_EQ(job.wait(), 0) << job.output();
  EXPECT_GE(steps_in(folder).back(), stopped + 3);
  EXPECT_FALSE(fs::exists(mark));
  EXPECT_TRUE(mentions(output_of(train_command(folder, "cpu", 2) + Strings{"--job.time_limit_minutes=5"}, 2),
                       {"needs checkpoint.enable"}));
}

TEST(Operating, ASchedulersWarningDuringTheStartIsNoDeadRank) {
  const TempDir folder;
  const int port = free_port();
  Process first(Strings{"TORCH_CPP_LOG_LEVEL=INFO"} + as_rank(0, port) + with_checkpoints(folder, 1'000'000));
  ASSERT_TRUE(first.wait_for_output("connected")) << first.output();
  first.signal(SIGUSR1);
  Process second(as_rank(1, port) + with_checkpoints(folder, 1'000'000));
  EXPECT_EQ(first.wait(), 0) << first.output();
  EXPECT_EQ(second.wait(), 0) << second.output();
  EXPECT_EQ(steps_in(folder), Shape{2});
}

TEST(Operating, AfterARequestToStopOnlyLaterStepsAreHurried) {
  std::atomic<bool> has_expired = false;
  Watchdog watchdog([&](const std::string& /*message*/) { has_expired = true; }, [] { return false; });
  watchdog.hurry({0, "hurried"});
  watchdog.arm({3600, "slow"}, /*may_hurry=*/false);
  EXPECT_FALSE(watchdog.is_disarmed_within(0.5) || has_expired);
  watchdog.arm({3600, "slow"}, /*may_hurry=*/true);
  while (!has_expired) std::this_thread::yield();
  EXPECT_TRUE(throws<Error>([&] { watchdog.check(); }, {"hurried"}));
}

TEST(Operating, MilestonesStayAndCanBeInspectedExportedAndAveraged) {
  const TempDir folder;
  Strings command = with_checkpoints(folder, 13) +
                    Strings{"--checkpoint.interval=2", "--checkpoint.keep_latest_k=2", "--checkpoint.keep_every=5"};
  output_of(command);
  EXPECT_EQ(steps_in(folder), (Shape{5, 10, 12, 13}));

  const Strings inspect{rhea_program(), "inspect", "--path"};
  EXPECT_TRUE(mentions(output_of(inspect + Strings{folder.path()}), {"13 of 13", "llama3", "optimizer/adamw: "}));
  EXPECT_TRUE(mentions(output_of(inspect + Strings{folder.path() / "checkpoint/step-5", "--show=tensors"}),
                       {"model/norm.weight\tF32\t["}));
  EXPECT_TRUE(
      mentions(output_of(inspect + Strings{source_dir() / "tests/data/checkpoint_v1"}), {"3 of 6", "Ranks:  2"}));
  EXPECT_TRUE(mentions(output_of(inspect + Strings{folder.path() / "nothing"}, 2), {"--path", "no rhea checkpoint"}));

  *std::ranges::find(command, "train") = "export";
  const auto exported = [&](const std::string& name, const Strings& arguments) {
    output_of(command + Strings{"--output", folder.path() / name} + arguments);
    return SafetensorsReader(folder.path() / name / "model.safetensors").read("lm_head.weight");
  };
  const Tensor last = exported("last", {});
  const Tensor mean =
      (exported("5", {"--checkpoint.load_step=5"}) + exported("10", {"--checkpoint.load_step=10"}) + last) / 3;
  EXPECT_TRUE(is_close(exported("mean", {"--average_with", "5", "10", "13"}) - last, mean - last, 1e-4));
  EXPECT_TRUE(mentions(output_of(command + Strings{"--average_with=4"}, 2), {"--average_with has 4"}));
}

}  // namespace
}  // namespace rhea::test
