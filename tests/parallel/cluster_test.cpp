// What happens only on a cluster, as far as one machine can show it.
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "rhea/framework/checkpoint/reader.h"
#include "rhea/framework/distributed/nccl_settings.h"
#include "rhea/framework/distributed/rendezvous.h"
#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

/// HashStore answers a request for many keys without get().
struct CountingStore final : c10d::HashStore {
  std::vector<uint8_t> get(const std::string& key) override {
    ++values_read;
    return HashStore::get(key);
  }
  std::vector<std::vector<uint8_t>> multiGet(const Strings& keys) override {
    values_read += std::ssize(keys);
    return HashStore::multiGet(keys);
  }
  std::atomic<int64_t> values_read = 0;
};

TEST(Cluster, ADecisionReadsTwoValuesForEachRankAndLeavesNoKey) {
  constexpr int kRanks = 64;
  CountingStore store;
  const auto run_rank = [&](int rank) {
    const auto last = [](const Strings& texts) { return texts.back(); };
    EXPECT_EQ(decide(store, "topic", rank, kRanks, str("\xff", rank), last, [] { return false; }),
              str("\xff", kRanks - 1));
  };
  std::vector<std::jthread> ranks;
  ranks.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) ranks.emplace_back(run_rank, rank);
  ranks.clear();
  EXPECT_EQ(store.values_read, 2 * (kRanks - 1));
  EXPECT_EQ(store.getNumKeys(), 0);
}

TEST(Cluster, ARankNeedsOnlyTheShardsThatItReads) {
  on_ranks(3, [](const WorldPtr& world) {
    TestRun run(tiny_config("cpu", {"checkpoint.enable=true", "checkpoint.folder=" + shared_folder().string()}),
                {.world = world});
    run.steps(1).trainer->finish();
    const fs::path step = shared_folder() / "step-1";
    world->on_rank_0([&] { fs::remove(step / Manifest::shard_name(2)); });
    EXPECT_TRUE(throws([&] { const CheckpointReader reader(step); }, {"rank-00002"}));
    const auto load = [&] {
      CheckpointReader(step, CheckpointReader::Shards::kThoseRead).load_model(run.trainer->model());
    };
    if (world->launch().rank == 2) {
      EXPECT_TRUE(throws(load, {"rank-00002"}));
    } else {
      EXPECT_NO_THROW(load());
    }
  });
}

TEST(Cluster, GpusAreSharedOnlyOnOneHost) {
  EXPECT_EQ(count_gpus({"n1\nA", "n1\nB", "n2\nC", "n2\nD"}), 4);
  EXPECT_EQ(count_gpus({"n1\nA", "n1\nB", "n1\nA"}), 2);
  EXPECT_TRUE(
      throws([] { count_gpus({"n1\nA", "n1\nB", "n2\nC", "n2\nC"}); }, {"ranks 2 and 3", "on n2", "fewer GPUs"}));
}

TEST(Cluster, ANodeThatCountsOtherRanksIsRefusedAtOnce) {
  const TempDir folder;
  const int port = free_port();
  const Process first(as_rank(0, port) + train_command(folder, "cpu", 4));
  Process second(as_rank(1, port) + Strings{"WORLD_SIZE=4"} + train_command(folder, "cpu", 4));
  EXPECT_EQ(second.wait(), 2);
  EXPECT_TRUE(mentions(second.output(), {"counts 4 ranks", "rank 0 counts 2"}));
}

TEST(Cluster, RanksWithOtherDataUnderTheSamePathAreRefused) {
  on_ranks(2, [](const WorldPtr& world) {
    const TempDir own;
    const auto data = open_data(
        {.parts = {{{own.write("a.txt", std::string(99, static_cast<char>('0' + world->launch().rank)))}}}}, 12, 67, 0);
    EXPECT_TRUE(throws([&] { const TestRun run(tiny_config("cpu"), {.data = data, .world = world}); },
                       {"different data", "fingerprint"}));
  });
}

TEST(Cluster, MpirunsLocalAndRemoteRanksMeetInsideABatchJob) {
  Environment local{{"OMPI_COMM_WORLD_RANK", "0"},
                    {"OMPI_COMM_WORLD_SIZE", "4"},
                    {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
                    {"SLURM_JOB_ID", "77"},
                    {"SLURM_JOB_NODELIST", "n[007-008]"}};
  const Launch first = Launch::detect(local);
  local.merge(Environment{
      {"SLURM_STEP_ID", "3"}, {"SLURM_STEP_NUM_TASKS", "1"}, {"SLURM_STEP_NODELIST", "n008"}, {"SLURM_PROCID", "0"}});
  const Launch remote = Launch::detect(local);
  EXPECT_EQ(first.address, "n007");
  EXPECT_EQ(std::tie(remote.address, remote.port), std::tie(first.address, first.port));
}

TEST(Cluster, TheCopiesOfTheLaunchScriptThatSrunStartsAreOneJob) {
  for (const auto& [nodes, mesh] : {std::pair{2, "4 ranks"}, {1, "2 ranks"}}) {
    const TempDir folder;
    const Strings step{"NGPU=2",
                       "SLURM_STEP_NUM_TASKS=2",
                       str("SLURM_STEP_NUM_NODES=", nodes),
                       "SLURM_STEP_NODELIST=127.0.0.[1-2]",
                       str("SLURM_JOB_ID=", free_port()),
                       "OMP_NUM_THREADS=1"};
    const Strings command = Strings{launch_script()} + train_command(folder, "cpu", 2);
    Process first(step + Strings{"SLURM_PROCID=0"} + command);
    Process second(step + Strings{"SLURM_PROCID=1"} + command);
    EXPECT_EQ(first.wait(), 0) << first.output();
    EXPECT_EQ(second.wait(), 0) << second.output();
    EXPECT_TRUE(mentions(first.output(), {mesh}));
  }
}

TEST(Cluster, NcclGetsSafeSettingsUnlessTheUserHasChosen) {
  const Environment both{{"NCCL_GRAPH_REGISTER", "0"}, {"NCCL_LAUNCH_ORDER_IMPLICIT", "1"}};
  EXPECT_EQ(nccl_settings(22809, {}), both);
  EXPECT_FALSE(nccl_settings(23300, {}).contains("NCCL_GRAPH_REGISTER"));
  const TempDir home;
  home.write(".nccl.conf", "NCCL_DEBUG=WARN\nNCCL_GRAPH_REGISTER=1\n");
  EXPECT_EQ(nccl_settings(22809, {{"HOME", home.path()}, {"NCCL_LAUNCH_ORDER_IMPLICIT", "0"}}), Environment{});
}

TEST(Cluster, NcclsVariablesAreSetBeforeAHostProgramCanUseIt) {
  if (RHEA_WITH_CUDA == 0) GTEST_SKIP() << "needs a build with CUDA";
  EXPECT_NE(std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT"), nullptr);
}

TEST(Cluster, AnNcclThatHangsBetweenArmHostsIsRefused) {
  EXPECT_TRUE(throws([] { require_sound_nccl(22809, "aarch64"); }, {"2.28.9", "pip install"}));
  EXPECT_NO_THROW(require_sound_nccl(22903, "aarch64"));
  EXPECT_NO_THROW(require_sound_nccl(22809, "x86_64"));
}

TEST(Cluster, AMachineWithAGpuIsToldFromOneWithout) {
  const TempDir devices;
  devices.write("nvidiactl", "");
  EXPECT_FALSE(is_given_a_gpu(devices.path(), nullptr));
  devices.write("nvidia3", "");
  for (const char* visible : {static_cast<const char*>(nullptr), "7"})
    EXPECT_TRUE(is_given_a_gpu(devices.path(), visible));
  for (const char* none : {"", "-1"}) EXPECT_FALSE(is_given_a_gpu(devices.path(), none));
}

TEST(ClusterGpu, AGpuThatCudaCannotUseIsNoReasonToTrainOnTheCpu) {
  REQUIRE_GPU();
  const TempDir folder;
  Process job(Strings{"CUDA_VISIBLE_DEVICES=99"} + train_command(folder, "auto", 1));
  EXPECT_EQ(job.wait(), 2);
  EXPECT_TRUE(mentions(job.output(), {"a GPU that rhea cannot use", "job.device=cpu"}));
}

ON_EACH_DEVICE(Communicators);

TEST_P(Communicators, AreConnectedOnlyIfUsedAndThePlanCountsThem) {
  on_ranks(4, [&](const WorldPtr& world) {
    const Strings mesh = Degrees{1, 2, 2}.overrides(8, 1);
    TestRun run(tiny_config(device_name(), mesh), {.world = world});
    run.steps(3);
    // All ranks, TP, and the shards' weights and gradients. A dense model needs neither of the experts' two.
    EXPECT_EQ(world->communicators(), 4);
    EXPECT_EQ(make_plan(Options(tiny_config("auto", mesh)), 4, at::kFloat).communicators, 4);
  });
}

TEST_P(Communicators, AreRenewedWithTheGraphOfARamp) {
  on_ranks(2, [&](const WorldPtr& world) {
    const Strings ramp{"training.local_batch_size=2", "training.global_batch_size=12",
                       "training.batch_size_ramp=[[4, 4], [8, 8]]"};
    TestRun run(tiny_config(device_name(), ramp), {.world = world});
    const int before = (run.steps(4), world->communicators());
    EXPECT_TRUE(
        all_close(run.steps(8).gradients(), TestRun(tiny_config(device_name(), ramp)).steps(12).gradients(), 5e-3));
    EXPECT_EQ(world->communicators(), before);
  });
}

TEST_P(Communicators, AWorldServesATrainerAfterAnyFailure) {
  on_ranks(2, [&](const WorldPtr& world) {
    const Strings diverging{"optimizer.lr=1e9", "grad_scaler.max_consecutive_skips=1"};
    EXPECT_TRUE(throws<Error>(
        [&] { TestRun(tiny_config(device_name(), diverging), {.world = world}).trainer->train(); }, {"not finite"}));
    EXPECT_TRUE(throws([&] { TestRun(tiny_config(device_name(), {"checkpoint.load_step=1"}), {.world = world}); },
                       {"load_step"}));
    if (!on_gpu()) {  // One rank fails inside a step, and leaves the other in a collective.
      const ProbeHook failing([&](const Tensor& hidden, Weight& /*spare*/) {
        if (world->launch().rank == 1) throw Error("out of luck");
        return hidden;
      });
      EXPECT_TRUE(throws<Error>([&] { TestRun(probe_config("cpu"), {.world = world}).steps(1); },
                                {world->launch().rank == 1 ? "out of luck" : "died or stalled"}));
    }
    TestRun run(tiny_config(device_name()), {.world = world});
    TestRun alone(tiny_config(device_name(), {"training.local_batch_size=8"}));
    EXPECT_TRUE(all_close(run.steps(3).gradients(), alone.steps(3).gradients(), 2e-3));
  });
}

}  // namespace
}  // namespace rhea::test
