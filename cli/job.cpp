#include "job.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <set>

#include "rhea/framework/base/error.h"
#include "rhea/framework/base/plugin.h"
#include "rhea/framework/distributed/launch.h"

namespace rhea::cli {
namespace {

std::vector<char*> pointers_to(Strings& words) {
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

pid_t spawn(Strings command, const Environment& environment, const fs::path& log) {
  Strings variables;
  for (const auto& [name, value] : environment) variables.push_back(str(name, "=", value));
  posix_spawn_file_actions_t output;
  posix_spawn_file_actions_init(&output);
  posix_spawn_file_actions_addopen(&output, 1, log.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0666);
  posix_spawn_file_actions_adddup2(&output, 1, 2);
  pid_t pid = 0;
  const int error = posix_spawn(&pid, command[0].c_str(), &output, nullptr, pointers_to(command).data(),
                                pointers_to(variables).data());
  posix_spawn_file_actions_destroy(&output);
  if (error != 0) throw Error("cannot start ", command[0], ": ", std::generic_category().message(error));
  return pid;
}

std::string first_error_in(const fs::path& log) {
  for (const std::string& line : split(read_text(log, INT32_MAX), '\n')) {
    if (line.starts_with("rhea: ")) return line.substr(std::size("rhea:"));
  }
  return "a rank crashed; see " + log.string();
}

}  // namespace

void run_training(const Strings& arguments, int ranks, const fs::path& log) {
  const auto& python = python_hooks();
  Strings command = python ? python->command : Strings{fs::read_symlink("/proc/self/exe")};
  command.emplace_back("train");
  command.insert(command.end(), arguments.begin(), arguments.end());
  Environment environment{{"WORLD_SIZE", str(ranks)},
                          {"MASTER_ADDR", "127.0.0.1"},
                          {"MASTER_PORT", str(free_port())},
                          {"LOG_RANK", "0"},
                          {"TORCHELASTIC_USE_AGENT_STORE", "False"}};
  environment.merge(process_environment());
  std::set<pid_t> running;
  for (int rank = 0; rank < ranks; ++rank) {
    environment["RANK"] = environment["LOCAL_RANK"] = str(rank);
    running.insert(spawn(command, environment, log));
  }
  int failure = 0;
  while (!running.empty()) {
    int status = 0;
    const pid_t pid = wait(&status);
    if (pid < 0 && errno != EINTR) throw Error("cannot wait for the ranks: ", std::generic_category().message(errno));
    if (running.erase(pid) == 0 || status == 0 || failure != 0) continue;
    failure = WIFEXITED(status) ? WEXITSTATUS(status) : 1;
    for (const pid_t other : running) kill(other, SIGKILL);
  }
  if (failure == 2) throw InputError(first_error_in(log));
  if (failure != 0) throw Error(first_error_in(log));
}

}  // namespace rhea::cli
