#include "support/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

namespace rhea::test {

Process::Process(const Strings& command) {
  Strings words = Strings{"env"} + command;
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, folder_.write("output", "").c_str(), O_WRONLY | O_APPEND,
                                   0);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  const int error = posix_spawnp(&pid_, "env", &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw Error("cannot start ", join(command, " "));
}

Process::~Process() {
  if (!status_) signal(SIGKILL);
  wait();
}

int Process::wait() {
  if (!status_) {
    int status = 0;
    waitpid(pid_, &status, 0);
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return *status_;
}

void Process::signal(int number) const { kill(pid_, number); }

std::string Process::output() const { return read_file(folder_.path() / "output"); }

bool Process::wait_for_output(const std::string& text) const {
  for (int attempt = 0; attempt < 2400; ++attempt) {
    if (output().find(text) != std::string::npos) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  return false;
}

std::string rhea_program() { return build_dir() / "rhea"; }
std::string launch_script() { return source_dir() / "scripts/launch.sh"; }

std::vector<nlohmann::json> read_metrics(const fs::path& folder) {
  std::vector<nlohmann::json> lines;
  for (const std::string& line : split(read_file(folder / "metrics.jsonl"), '\n')) {
    if (!line.empty()) lines.push_back(nlohmann::json::parse(line));
  }
  return lines;
}

Strings train_command(const TempDir& folder, const std::string& device, int steps) {
  return {rhea_program(),
          "train",
          "--job.dump_folder",
          folder.path(),
          "--job.device",
          device,
          str("--training.steps=", steps),
          "--training.dataset=random",
          "--training.seq_len=8",
          "--training.local_batch_size=1",
          "--training.global_batch_size=4",
          "--training.mixed_precision_param=float32",
          "--model.dim=32",
          "--model.n_layers=2",
          "--model.n_heads=2",
          "--model.vocab_size=64"};
}

Strings as_rank(int rank, int port) {
  return {str("RANK=", rank), "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", str("MASTER_PORT=", port), "OMP_NUM_THREADS=1"};
}

fs::path shared_folder() {
  const char* folder = std::getenv("RHEA_TEST_FOLDER");
  return folder != nullptr ? folder : "";
}

void on_ranks(int ranks, const std::function<void(const std::shared_ptr<World>&)>& body) {
  if (!shared_folder().empty()) return body(std::make_shared<World>());
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const TempDir folder;
  Process job({"-u", "GTEST_TOTAL_SHARDS", "-u", "GTEST_SHARD_INDEX", "RHEA_TEST_FOLDER=" + folder.path().string(),
               str("NGPU=", ranks), launch_script(), fs::read_symlink("/proc/self/exe"),
               str("--gtest_filter=", test.test_suite_name(), ".", test.name())});
  EXPECT_EQ(job.wait(), 0) << job.output();
  EXPECT_TRUE(mentions(job.output(), {"[  PASSED  ] 1 test"}));
}

}  // namespace rhea::test
