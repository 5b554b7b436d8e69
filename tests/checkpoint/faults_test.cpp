// Signals, full disks, damage and rivals, on the real program.
#include <csignal>
#include <fstream>

#include "rhea/framework/base/folder_lock.h"
#include "rhea/framework/checkpoint/folder.h"
#include "support/process.h"

namespace rhea::test {
namespace {

Strings saving_run(const TempDir& folder, int steps, const std::string& device = "cpu") {
  return train_command(folder, device, steps) + Strings{"--checkpoint.enable", "--checkpoint.keep_latest_k=1"};
}

Shape saved_steps(const TempDir& folder) { return CheckpointFolder(folder.path() / "checkpoint").steps(); }

void expect_both_ranks_to_fail(const Strings& command, int status, const Strings& words,
                               const Strings& second_prefix = {}) {
  const int port = free_port();
  Process first(as_rank(0, port) + command);
  Process second(as_rank(1, port) + second_prefix + command);
  for (Process* rank : {&first, &second}) {
    EXPECT_EQ(rank->wait(), status) << rank->output();
    EXPECT_TRUE(mentions(rank->output(), words));
  }
}

void run_on_two_ranks(const Strings& command) {
  Process job(Strings{"NGPU=2", launch_script()} + command);
  ASSERT_EQ(job.wait(), 0) << job.output();
}

ON_EACH_DEVICE(StoppingRanks);

TEST_P(StoppingRanks, ASignalToOneSavesAllAtOneStep) {
  const TempDir folder;
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1}) {
    const int port = free_port();
    const Strings command = saving_run(folder, 1'000'000, device_name());
    Process first(as_rank(0, port) + command);
    Process second(as_rank(1, port) + command);
    ASSERT_TRUE(
        first.wait_for_output(str(" ", saved_steps(folder).empty() ? 5 : saved_steps(folder)[0] + 5, "/1000000")));
    second.signal(signal);
    EXPECT_EQ(first.wait(), 0) << first.output();
    EXPECT_EQ(second.wait(), 0) << second.output();
    EXPECT_TRUE(mentions(first.output(), {"Stopped on request"}));
    const auto lines = read_metrics(folder.path());
    EXPECT_EQ(saved_steps(folder), Shape{std::ssize(lines)});
    EXPECT_EQ(lines.back()["step"], lines.size());
  }
}

TEST_P(StoppingRanks, DoesNotWaitForAPeerThatIsGone) {
  const TempDir folder;
  const int port = free_port();
  const Strings command = saving_run(folder, 1'000'000, device_name()) + Strings{"--checkpoint.interval=1000000"};
  Process first(as_rank(0, port) + command);
  const Process second(as_rank(1, port) + command);
  ASSERT_TRUE(first.wait_for_output(" 5/1000000")) << first.output();
  second.signal(SIGSTOP);
  first.signal(SIGTERM);
  EXPECT_EQ(first.wait(), 1);
  EXPECT_TRUE(mentions(first.output(), {"asked to stop", "died or stalled"}));
}

TEST(CheckpointFaults, TheLauncherLetsItsRanksSaveAndASecondJobIsRefused) {
  const TempDir folder;
  Process job(Strings{"NGPU=2", launch_script()} + saving_run(folder, 1'000'000));
  ASSERT_TRUE(job.wait_for_output(" 5/1000000")) << job.output();
  expect_both_ranks_to_fail(saving_run(folder, 2), 2, {"another job is running", "job.dump_folder"});
  const TempDir other;
  Process rival(saving_run(other, 2) + Strings{"--checkpoint.folder", folder.path() / "checkpoint"});
  EXPECT_EQ(rival.wait(), 2) << rival.output();
  job.signal(SIGTERM);
  EXPECT_EQ(job.wait(), 0) << job.output();
  EXPECT_EQ(saved_steps(folder).size(), 1);
  EXPECT_FALSE(fs::exists(folder.path() / "previous"));
}

TEST(CheckpointFaults, AFullDiskOnOneRankIsNamedAndTheLastCheckpointStays) {
  const TempDir folder;
  run_on_two_ranks(saving_run(folder, 2));
  for (const char* mode : {"disabled", "async"}) {
    expect_both_ranks_to_fail(saving_run(folder, 4) + Strings{"--checkpoint.async_mode", mode}, 1,
                              {"step 4 was not saved", "rank-00001.safetensors", "File too large"},
                              {"prlimit", "--fsize=20000"});
    EXPECT_EQ(saved_steps(folder), Shape{2});
    EXPECT_FALSE(fs::exists(folder.path() / "checkpoint/step-4.unfinished"));
  }
}

TEST(CheckpointFaults, WhatAKillLeftOfASaveIsPassedOver) {
  const TempDir folder;
  run_on_two_ranks(saving_run(folder, 2));
  folder.write("checkpoint/step-4.unfinished/rank-00000.safetensors", "half");
  std::ofstream(folder.path() / "metrics.jsonl", std::ios::app) << "{\"step\":3}\n{\"step\":4,\"lo";
  run_on_two_ranks(saving_run(folder, 4));
  EXPECT_EQ(saved_steps(folder), (Shape{2, 4}));
  EXPECT_EQ(read_metrics(folder.path()).size(), 4);
  EXPECT_EQ(read_file(folder.path() / "previous/1/metrics.jsonl"), "{\"step\":3}\n{\"step\":4,\"lo");
}

TEST(CheckpointFaults, DamageIsNamedOnEveryRankAndNothingChanges) {
  const TempDir folder;
  run_on_two_ranks(saving_run(folder, 2));
  const std::string metrics = read_file(folder.path() / "metrics.jsonl");
  expect_both_ranks_to_fail(saving_run(folder, 4) + Strings{"--checkpoint.load_step=3"}, 2,
                            {"step-3", "saved steps are 2"});
  const auto damage = [&](const std::string& name, const std::function<void(std::string&)>& change,
                          const std::string& word) {
    const std::string path = "checkpoint/step-2/" + name;
    const std::string intact = read_file(folder.path() / path);
    std::string bytes = intact;
    change(bytes);
    folder.write(path, bytes);
    expect_both_ranks_to_fail(saving_run(folder, 4), 2, {path, word});
    folder.write(path, intact);
  };
  damage("rank-00001.safetensors", [](std::string& bytes) { bytes.pop_back(); }, "cut short");
  damage("rank-00001.safetensors", [](std::string& bytes) { bytes[bytes.size() / 2] ^= 1; }, "checksum");
  damage("manifest.json", [](std::string& bytes) { bytes[bytes.find("\"step\":2") + 7] = '3'; }, "checksum");
  damage("manifest.json", [](std::string& bytes) { bytes[bytes.find("\"version\":2") + 10] = '9'; }, "newer rhea");
  EXPECT_EQ(read_file(folder.path() / "metrics.jsonl"), metrics);
}

TEST(CheckpointFaults, AfterDamageThatOneRankFindsAllMayGoOnFromTheCheckpointBefore) {
  const TempDir folder;
  const Strings keeping{"--checkpoint.interval=2", "--checkpoint.keep_latest_k=2"};
  run_on_two_ranks(saving_run(folder, 4) + keeping);
  const std::string shard = "step-4/rank-00001.safetensors";
  std::string bytes = read_file(folder.path() / "checkpoint" / shard);
  bytes[bytes.size() / 2] ^= 1;
  folder.write("checkpoint/" + shard, bytes);
  expect_both_ranks_to_fail(saving_run(folder, 6), 2, {shard, "earlier saved steps are 2", "checkpoint.skip_damaged"});
  expect_both_ranks_to_fail(saving_run(folder, 6) + Strings{"--checkpoint.skip_damaged", "--model.ffn_dim=9"}, 2,
                            {"step-4 holds another model"});
  Strings exporting = saving_run(folder, 6) + Strings{"--checkpoint.skip_damaged"};
  *std::ranges::find(exporting, "train") = "export";
  Process reader(exporting);
  EXPECT_EQ(reader.wait(), 0);
  EXPECT_TRUE(mentions(reader.output(), {"step-2 to"}));

  Process job(Strings{"NGPU=2", launch_script()} + saving_run(folder, 6) + Strings{"--checkpoint.skip_damaged"});
  ASSERT_EQ(job.wait(), 0) << job.output();
  EXPECT_TRUE(mentions(job.output(), {shard, "Going back to step 2", "step 3/6"}));
  EXPECT_EQ(saved_steps(folder), (Shape{2, 6}));  // A run of more steps has gone on from step 2.
  EXPECT_EQ(read_file(folder.path() / "checkpoint/superseded/1" / shard), bytes);
  EXPECT_EQ(read_metrics(folder.path()).size(), 6);
}

std::map<std::string, std::string> contents_of(const fs::path& folder) {
  std::map<std::string, std::string> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.path().filename().string().starts_with(".lock"))
      files[entry.path()] = entry.is_directory() ? "" : read_file(entry.path());
  }
  return files;
}

TEST(CheckpointFaults, AFinishedJobThatIsStartedAgainOnlyClearsWhatIsUnfinished) {
  const TempDir folder;
  const Strings job = saving_run(folder, 2) + Strings{"--checkpoint.last_save_in_hf", "--metrics.enable_tensorboard"};
  ASSERT_EQ(Process(job).wait(), 0);
  const FolderLock busy(folder.path() / "hf.unfinished-8", /*lease_seconds=*/3600);
  const auto before = contents_of(folder.path());
  folder.write("hf.unfinished-7/model.safetensors", "half");
  ASSERT_EQ(Process(job + Strings{"--metrics.log_freq=7"}).wait(), 0);
  EXPECT_TRUE(contents_of(folder.path()) == before);
  Process other(job + Strings{"--optimizer.lr=0.125"});
  EXPECT_EQ(other.wait(), 2);
  EXPECT_TRUE(mentions(other.output(), {"finished run with other settings", "optimizer.lr"}));
  EXPECT_TRUE(contents_of(folder.path()) == before);

  fs::remove(folder.path() / "hf/model.safetensors");
  ASSERT_EQ(Process(job).wait(), 0);
  EXPECT_TRUE(fs::exists(folder.path() / "hf/model.safetensors"));

  ASSERT_EQ(Process(job + Strings{"--checkpoint.export_dtype=bfloat16"}).wait(), 0);
  EXPECT_TRUE(mentions(read_file(folder.path() / "hf/config.json"), {"bfloat16"}));
}

}  // namespace
}  // namespace rhea::test
