// What a program that embeds rhea relies on.
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

TEST(Embedding, AProgramMayBringItsOwnProcessGroup) {
  on_ranks(2, [](const WorldPtr& launched) {
    const auto store = c10::make_intrusive<c10d::FileStore>(shared_folder() / "store", -1);
    const auto group = c10::make_intrusive<c10d::ProcessGroup>(store, launched->launch().rank, 2);
    const Named expected = TestRun(tiny_config("cpu", {"training.local_batch_size=8"})).steps(2).weights();
    unsetenv("MASTER_PORT");
    for (int time = 0; time < 2; ++time) {
      TestRun run(tiny_config("cpu"), {.world = std::make_shared<World>(*group, /*local_rank=*/0)});
      EXPECT_TRUE(is_close(run.steps(2).trainer->weight("output.weight"), expected.at("output.weight"), 1e-5));
    }
  });
}

TEST(Embedding, NumbersInCodeKeepTheirValueAndMistakesAreExceptions) {
  Config config = tiny_config("cpu");
  TestRun run(config.set("optimizer.lr", 1.0 / 3).set("training.steps", 7).set("debug.deterministic", true));
  EXPECT_EQ(run.trainer->options().optimizer.main().step.lr, 1.0 / 3);
  EXPECT_TRUE(run.trainer->options().debug.deterministic);
  EXPECT_TRUE(throws([&] { run.trainer->weight("output.wieght"); }, {"Did you mean \"output.weight\"?"}));
  EXPECT_TRUE(throws([&] { run.trainer->save(); }, {"checkpoint.enable"}));
  EXPECT_EQ(run.steps(1).metrics.size(), 1);
}

TEST(EmbeddingGpu, ATrainerReturnsAllItsMemory) {
  REQUIRE_GPU();
  const TempDir dir;
  const at::Device gpu = choose_device(DeviceChoice::kCuda, 0);
  const double before = allocated_bytes(gpu).value_or(NAN);
  for (int time = 0; time < 2; ++time) {
    TestRun(tiny_config("cuda", {"model.vocab_size=100000", "optimizer.name=muon",
                                 "training.mixed_precision_param=bfloat16", "checkpoint.enable=true",
                                 "checkpoint.async_mode=async", "checkpoint.folder=" + dir.path().string()}))
        .steps(3)
        .trainer->finish();
    EXPECT_LE(allocated_bytes(gpu), before);
  }
}

}  // namespace
}  // namespace rhea::test
