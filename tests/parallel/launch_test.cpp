#include <csignal>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "rhea/framework/distributed/rendezvous.h"
#include "support/process.h"

namespace rhea::test {
namespace {

using Clock = std::chrono::steady_clock;

void expect_the_one_process_result(const TempDir& folder, const std::string& device) {
  const TempDir alone;
  ASSERT_EQ(Process(train_command(alone, device, 4)).wait(), 0);
  const auto lines = read_metrics(folder.path());
  ASSERT_EQ(lines.size(), 4);
  for (const char* key : {"loss", "grad_norm"})
    EXPECT_NEAR(lines[3][key], read_metrics(alone.path())[3][key], 1e-4) << key;
}

TEST(FreePort, LiesBelowThoseOfOutgoingConnections) { EXPECT_LT(free_port(), 32'768); }

std::optional<Strings> find_torchrun() {
  for (const std::string& python : {(source_dir() / ".venv/bin/python").string(), std::string("python3")}) {
    const std::string probe = "import importlib.util as u, sys; sys.exit(u.find_spec('torch') is None)";
    if (Process({python, "-c", probe}).wait() == 0)
      return Strings{python, "-m", "torch.distributed.run", "--no-python"};
  }
  return std::nullopt;
}

Shape children_of(int pid) {
  Shape children;
  for (const auto& entry : fs::directory_iterator("/proc")) {
    const std::string status = read_file(entry.path() / "status");
    if (status.find("Name:\trhea\n") != std::string::npos &&
        status.find(str("\nPPid:\t", pid, "\n")) != std::string::npos) {
      children.push_back(std::stoi(entry.path().filename()));
    }
  }
  return children;
}

TEST(LaunchVariables, TorchrunWinsOverSlurmAndABatchScriptIsOneProcess) {
  Environment variables{{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}, {"SLURM_JOB_ID", "77"}};
  EXPECT_EQ(Launch::detect(variables).world_size, 1);
  variables.merge(Environment{
      {"SLURM_STEP_NUM_TASKS", "8"}, {"SLURM_LOCALID", "3"}, {"SLURM_STEP_NODELIST", "n[007-015,020]x,m2"}});
  const Launch slurm = Launch::detect(variables);
  EXPECT_EQ(std::tuple(slurm.world_size, slurm.local_rank, slurm.address), std::tuple(8, 3, "n007x"));
  variables.merge(Environment{{"RANK", "5"},
                              {"WORLD_SIZE", "64"},
                              {"LOCAL_RANK", "1"},
                              {"MASTER_ADDR", "head"},
                              {"MASTER_PORT", "1234"},
                              {"TORCHELASTIC_USE_AGENT_STORE", "True"}});
  const Launch torchrun = Launch::detect(variables);
  EXPECT_EQ(std::tuple(torchrun.rank, torchrun.world_size, torchrun.local_rank, torchrun.address, torchrun.port),
            std::tuple(5, 64, 1, "head", 1234));
  EXPECT_TRUE(torchrun.launcher_serves_store);
}

TEST(LaunchVariables, MpiNeedsAnAddressOnlyAcrossNodes) {
  EXPECT_EQ(Launch::detect({{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}, {"MPI_LOCALRANKID", "1"}, {"MPI_LOCALNRANKS", "2"}})
                .address,
            "127.0.0.1");
  EXPECT_TRUE(throws(
      [] {
        Launch::detect(
            {{"OMPI_COMM_WORLD_RANK", "1"}, {"OMPI_COMM_WORLD_SIZE", "4"}, {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}});
      },
      {"MASTER_ADDR"}));
  EXPECT_TRUE(throws([] { Launch::detect({{"RANK", "2"}, {"WORLD_SIZE", "2"}}); }, {"RANK", "0 to 1"}));
}

TEST(Rendezvous, ANewAttemptNeverSeesTheLastOnesKeys) {
  const StorePtr store = c10::make_intrusive<c10d::HashStore>();
  for (const int late_rank : {0, 1, 0}) {
    const auto attempt = [&](int rank) {
      if (rank == late_rank) std::this_thread::sleep_for(std::chrono::milliseconds(50));
      const StorePtr own = isolate_attempt(store, rank, 2);
      EXPECT_EQ(own->add(str("communicator", rank), 1), 1);
      const auto joined = [](const Strings& texts) { return join(texts); };
      EXPECT_EQ(decide(*own, "topic", rank, 2, str(late_rank, rank), joined, [] { return false; }),
                str(late_rank, "0, ", late_rank, 1));
    };
    const std::jthread other(attempt, 1);
    attempt(0);
  }
}

ON_EACH_DEVICE(Launching);

TEST_P(Launching, TwoTorchrunNodesSurviveARestart) {
  const auto torchrun = find_torchrun();
  if (!torchrun) GTEST_SKIP() << "needs the Python package torch";
  const TempDir folder;
  // The first attempt trains to its end, leaves its keys in the store, and then fails.
  const Strings fail_once{"sh", "-c", R"("$@" && test "$TORCHELASTIC_RESTART_COUNT" = 1)", "sh"};
  const Strings options{"--nnodes=2", "--nproc_per_node=2", "--max_restarts=1", "--master_addr=127.0.0.1",
                        str("--master_port=", free_port())};
  const Strings command =
      fail_once + train_command(folder, device_name(), 4) + Strings{"--parallelism.tensor_parallel_degree=2"};
  Process first(*torchrun + options + Strings{"--node_rank=0"} + command);
  Process second(*torchrun + options + Strings{"--node_rank=1"} + command);
  ASSERT_EQ(first.wait(), 0) << first.output();
  ASSERT_EQ(second.wait(), 0) << second.output();
  EXPECT_TRUE(fs::exists(folder.path() / "previous/1/metrics.jsonl"));
  EXPECT_FALSE(mentions(second.output(), {"step 1/4"}));
  expect_the_one_process_result(folder, device_name());
}

TEST(Mpirun, GivesTheOneProcessResult) {
  if (!mentions(
          [] {
            Process version({"mpirun", "--version"});
            version.wait();
            return version.output();
          }(),
          {"Open MPI"}))
    GTEST_SKIP() << "needs Open MPI";
  const TempDir folder;
  Process job(Strings{str("MASTER_PORT=", free_port()), "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"} +
              train_command(folder, "cpu", 4));
  ASSERT_EQ(job.wait(), 0) << job.output();
  expect_the_one_process_result(folder, "cpu");
}

TEST_P(Launching, EpOnADenseModelTrainsAndEveryRankExitsCleanly) {
  const TempDir folder;
  Process job(Strings{"NGPU=4", "LOG_RANK=2", launch_script()} + train_command(folder, device_name(), 4) +
              Strings{"--parallelism.data_parallel_shard_degree=4", "--parallelism.expert_parallel_degree=2",
                      "--compile.passes", "transformer_block_bucketing"});
  ASSERT_TRUE(job.wait_for_output("Finished")) << job.output();
  const auto finished = Clock::now();
  EXPECT_EQ(job.wait(), 0) << job.output();
  EXPECT_LT(Clock::now() - finished, std::chrono::seconds(20));
  EXPECT_TRUE(mentions(job.output(), {"has no effect"}));
  EXPECT_EQ(job.output().find("step 4/4"), job.output().rfind("step 4/4")) << "only one rank prints";
  expect_the_one_process_result(folder, device_name());
}

TEST(Faults, RanksWithDifferentConfigsAreRefused) {
  const TempDir folder;
  const int port = free_port();
  Process first(as_rank(0, port) + train_command(folder, "cpu", 4));
  Process second(as_rank(1, port) + train_command(folder, "cpu", 5));
  for (Process* rank : {&first, &second}) {
    EXPECT_EQ(rank->wait(), 2);
    EXPECT_TRUE(mentions(rank->output(), {rank == &first ? "rhea: rank 0" : "rhea: rank 1", "different configs",
                                          "steps: 4", "steps: 5"}));
  }
}

TEST(Faults, ARankThatNeverJoinsIsNamed) {
  const TempDir folder;
  Process first(as_rank(0, free_port()) + train_command(folder, "cpu", 4) + Strings{"--comm.init_timeout_seconds=2"});
  EXPECT_EQ(first.wait(), 1);
  EXPECT_TRUE(mentions(first.output(), {"did not join", "rank 1"}));
}

TEST(Faults, AStoreThatStallsAtTheStartEndsItsPeers) {
  const TempDir folder;
  const int port = free_port();
  const Process first(Strings{"TORCH_CPP_LOG_LEVEL=INFO"} + as_rank(0, port) + train_command(folder, "cpu", 4));
  ASSERT_TRUE(first.wait_for_output("connected")) << first.output();
  first.signal(SIGSTOP);
  Process second(as_rank(1, port) + train_command(folder, "cpu", 4) + Strings{"--comm.init_timeout_seconds=2"});
  EXPECT_EQ(second.wait(), 1);
  EXPECT_TRUE(mentions(second.output(), {"rhea: rank 1: "}));
}

TEST_P(Launching, ADeadOrStalledPeerEndsTheJobWithoutALauncher) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    const TempDir folder;
    const int port = free_port();
    const Strings command = train_command(folder, device_name(), 1'000'000) + Strings{"--comm.train_timeout_seconds=4"};
    Process first(as_rank(0, port) + command);
    const Process second(as_rank(1, port) + command);
    ASSERT_TRUE(first.wait_for_output(" 5/1000000")) << first.output();
    second.signal(signal);
    const auto struck = Clock::now();
    EXPECT_EQ(first.wait(), 1) << first.output();
    EXPECT_LT(Clock::now() - struck, std::chrono::seconds(15));
    EXPECT_TRUE(mentions(first.output(), {"rhea: rank 0: ", "died or stalled"}));
  }
}

TEST_P(Launching, AStepOfManyPassesMayOutlastTheStallLimit) {
  // The watchdog allows a second more than the limit. Each try has as many passes as would take 4 s.
  double passes = on_gpu() ? 100 : 400;
  double step_ms = 0;
  while (step_ms < 2500) {
    const TempDir folder;
    Process job(
        Strings{"NGPU=2", launch_script()} + train_command(folder, device_name(), 3) +
        Strings{"--comm.train_timeout_seconds=0.5", str("--training.global_batch_size=", 2 * std::llround(passes))});
    ASSERT_EQ(job.wait(), 0) << job.output();
    step_ms = read_metrics(folder.path()).back()["step_ms"];
    passes *= 4000 / step_ms;
  }
}

TEST(Launch, OneNodeListensOnLoopbackAlone) {
  const auto is_one_node = [](Environment variables) {
    variables.merge(Environment{{"RANK", "0"}, {"WORLD_SIZE", "4"}, {"MASTER_ADDR", "localhost"}});
    return Launch::detect(variables).is_one_node;
  };
  EXPECT_TRUE(is_one_node({}) && is_one_node({{"MASTER_ADDR", "head"}, {"LOCAL_WORLD_SIZE", "4"}}));
  EXPECT_FALSE(is_one_node({{"MASTER_ADDR", "head"}}) || is_one_node({{"LOCAL_WORLD_SIZE", "2"}}));

  const int port = free_port();
  const StorePtr store = open_store({.world_size = 2, .port = port, .is_one_node = true}, std::chrono::seconds(10));
  const std::string listening = str(":", std::hex, std::uppercase, port, " 00000000:0000 0A");
  Process table({"cat", "/proc/net/tcp"});
  table.wait();
  EXPECT_TRUE(mentions(table.output(), {"0100007F" + listening}));
}

TEST(Faults, TheLauncherLeavesNoProcessBehind) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    const TempDir folder;
    Process job(Strings{"NGPU=2", launch_script()} + train_command(folder, "cpu", 1'000'000) +
                Strings{"--comm.train_timeout_seconds=4"});
    ASSERT_TRUE(job.wait_for_output(" 5/1000000")) << job.output();
    const Shape ranks = children_of(job.pid());
    ASSERT_EQ(ranks.size(), 2);
    kill(static_cast<int>(ranks[1]), signal);
    EXPECT_EQ(job.wait(), 1) << job.output();
    EXPECT_TRUE(mentions(job.output(), {"rhea: rank "}));
    for (const int64_t pid : ranks) EXPECT_NE(kill(static_cast<int>(pid), 0), 0);
  }
}

}  // namespace
}  // namespace rhea::test
