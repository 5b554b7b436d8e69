// Errors that leave the state sound: they are found at the start if they can be, and otherwise all ranks save first.
#include <csignal>

#include "rhea/framework/checkpoint/folder.h"
#include "support/process.h"
#include "support/token_files.h"
#include "support/training.h"

namespace rhea::test {
namespace {

struct FailsAt final : DataSource {
  explicit FailsAt(int64_t bad_sample) : bad(bad_sample) {}
  void read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const override {
    if (sample == bad) throw InputError("sample ", sample, " is unreadable");
    std::ranges::fill(tokens, sample % 67);
    std::ranges::fill(labels, (sample + 1) % 67);
  }
  int64_t bad;
};

struct AfterStep final : Callback {
  explicit AfterStep(std::function<void(Trainer&)> function) : action(std::move(function)) {}
  void after_step(Trainer& trainer) override { action(trainer); }
  std::function<void(Trainer&)> action;
};

Strings saving_in(const fs::path& folder) { return {"checkpoint.enable=true", "checkpoint.folder=" + folder.string()}; }

ON_EACH_DEVICE(LateError);

TEST_P(LateError, ABatchThatOneRankCannotReadLosesNoStepBeforeIt) {
  on_ranks(2, [&](const WorldPtr& world) {
    for (const int bad_step : {1, 2, 3, 7}) {
      const fs::path folder = shared_folder() / str(bad_step);
      const Strings options = saving_in(folder) + Strings{"checkpoint.async_mode=async", "checkpoint.interval=5"};
      const auto data = std::make_shared<FailsAt>(8 * bad_step - 1);
      Named reached;
      {
        const TestRun run(tiny_config(device_name(), options), {.data = data, .world = world});
        EXPECT_TRUE(throws([&] { run.trainer->train(); }, {str("sample ", data->bad, " is unreadable")}));
        EXPECT_EQ(run.metrics.size(), bad_step - 1);
        reached = run.weights();
      }
      const TestRun again(tiny_config(device_name(), options), {.data = data, .world = world});
      EXPECT_EQ(again.trainer->steps_taken(), bad_step - 1);
      EXPECT_TRUE(all_close(again.weights(), reached, 0));
    }
  });
}

TEST_P(LateError, AProgramsOwnLoopAndCallbacksGetTheSame) {
  const TempDir dir;
  TestRun run(tiny_config(device_name(), saving_in(dir.path() / "data")), {.data = std::make_shared<FailsAt>(20)});
  run.steps(5);
  EXPECT_TRUE(throws([&] { run.trainer->step(); }, {"unreadable"}));
  EXPECT_EQ(CheckpointFolder(dir.path() / "data").steps(), Shape{5});

  const TestRun other(tiny_config(device_name(), saving_in(dir.path() / "upload")));
  other.trainer->add(std::make_shared<AfterStep>([](Trainer& trainer) {
    if (trainer.steps_taken() == 4) trainer.defer_errors([] { throw std::range_error("the upload failed"); });
  }));
  EXPECT_TRUE(throws<std::range_error>([&] { other.trainer->train(); }, {"upload"}));
  EXPECT_EQ(CheckpointFolder(dir.path() / "upload").steps(), Shape{4});
}

void expect_a_save_after_a_callback_throws(const Config& config, const WorldPtr& world, int64_t saved_step) {
  const bool fails = world->launch().rank == world->launch().world_size - 1;
  Named reached;
  {
    const TestRun run(config, {.world = world});
    run.trainer->add(std::make_shared<AfterStep>([&](Trainer& trainer) {
      if (fails && trainer.steps_taken() == 4) throw Error("the upload failed");
    }));
    EXPECT_TRUE(throws<Error>([&] { run.trainer->train(); }, {"the upload failed"}));
    EXPECT_EQ(run.metrics.size(), saved_step) << "no line of metrics is lost";
    reached = run.weights();
  }
  const TestRun again(config, {.world = world});
  EXPECT_EQ(again.trainer->steps_taken(), saved_step);
  EXPECT_TRUE(all_close(again.weights(), reached, 0));
}

TEST_P(LateError, ACallbackThatThrowsLosesNoStep) {
  const TempDir dir;
  expect_a_save_after_a_callback_throws(tiny_config(device_name(), saving_in(dir.path())), std::make_shared<World>(),
                                        4);
}

TEST_P(LateError, ACallbackThatThrowsOnOneOfTwoRanksLosesNoStep) {
  on_ranks(2, [&](const WorldPtr& world) {
    expect_a_save_after_a_callback_throws(tiny_config(device_name(), saving_in(shared_folder())), world, 6);
  });
}

TEST(LateErrors, DataPastTheLastStepDoesNotMatter) {
  const TestRun run(tiny_config("cpu", {"training.steps=5"}), {.data = std::make_shared<FailsAt>(20)});
  run.trainer->train();
  EXPECT_EQ(run.metrics.size(), 5);
}

TEST(LateErrors, ValidationDataIsCheckedAtTheStartAndMayStillFailOnOneRank) {
  on_ranks(2, [](const WorldPtr& world) {
    const fs::path file = shared_folder() / "val.txt";
    const Strings options =
        saving_in(shared_folder() / "saved") +
        Strings{"validation.enable=true", "validation.freq=4", "validation.dataset_path=" + file.string()};
    world->join({}, at::kCPU, *std::make_shared<Logger>());
    world->on_rank_0([&] {
      write_durably(file, std::string(97, '0'));
      write_durably(file.string() + ".mask", std::string(97, '\0'));
    });
    EXPECT_TRUE(throws([&] { const TestRun run(tiny_config("cpu", options), {.world = world}); }, {"no target"}));
    world->agree([] {});
    world->on_rank_0([&] { fs::remove(file.string() + ".mask"); });

    const TestRun run(tiny_config("cpu", options), {.world = world});
    world->on_rank_0([&] { fs::resize_file(file, 60); });  // Rank 0's four samples are still there.
    EXPECT_TRUE(throws([&] { run.trainer->train(); }, {"val.txt is cut short"}));
    EXPECT_EQ(CheckpointFolder(shared_folder() / "saved").steps(), Shape{4});
  });
}

/// The obstacle can be put in place only after the start, which would notice or clear it. Returns false if the run has
/// passed that output by then, since it would go on for good.
bool check_blocked_output(const std::string& blocked, const std::string& option) {
  SCOPED_TRACE(blocked);
  const TempDir folder;
  const CheckpointFolder checkpoints(folder.path() / "checkpoint");
  const int port = free_port();
  const Strings command =
      train_command(folder, "cpu", 1'000'000) + Strings{"--checkpoint.enable", "--checkpoint.async_mode=async", option};
  // Rank 0's files may grow only so far, which a shard of this small model does not.
  const Strings limit = blocked == "metrics.jsonl" ? Strings{"prlimit", "--fsize=30000"} : Strings{};
  const Strings small{"--model.dim=4", "--model.n_layers=1", "--model.ffn_dim=4", "--checkpoint.keep_latest_k=1"};
  Process first(as_rank(0, port) + limit + command + small);
  Process second(as_rank(1, port) + command + small);
  EXPECT_TRUE(first.wait_for_output(" 1/1000000")) << first.output();
  if (limit.empty()) {
    first.signal(SIGSTOP);
    const fs::path obstacle = folder.write(blocked, "a file where a folder belongs");
    if (!fs::is_regular_file(obstacle) || !checkpoints.steps().empty()) return false;
    first.signal(SIGCONT);
  }
  for (Process* rank : {&first, &second}) {
    EXPECT_EQ(rank->wait(), 1) << rank->output();
    EXPECT_TRUE(mentions(rank->output(), {fs::path(blocked).filename()}));
  }
  const Shape saved = checkpoints.steps();
  EXPECT_EQ(saved.size(), 1);
  EXPECT_GE(saved.at(0), 10);
  EXPECT_TRUE(mentions(first.output(), {str("step ", saved[0], " is the last")}));
  return true;
}

TEST(LateErrors, AnOutputThatCannotBeWrittenEndsTheRunAfterASave) {
  for (const auto& [blocked, option] : {std::pair{"metrics.jsonl", "--metrics.log_freq=3"},
                                        {"profile", "--profiling.enable_profiling"},
                                        {"checkpoint/step-10.unfinished", "--checkpoint.interval=10"}}) {
    for (int attempt = 0; !check_blocked_output(blocked, option); ++attempt) ASSERT_LT(attempt, 20) << blocked;
  }
}

}  // namespace
}  // namespace rhea::test
