#pragma once

#include <nlohmann/json.hpp>

#include "rhea/framework/distributed/world.h"
#include "support/support.h"

namespace rhea::test {

/// A program running in the background, killed if it is left behind.
class Process {
 public:
  /// `command` may begin with NAME=value words, as for env.
  explicit Process(const Strings& command);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  /// The exit status, or 128 plus the signal.
  int wait();
  void signal(int number) const;
  int pid() const { return pid_; }

  /// Standard output and error so far.
  std::string output() const;
  bool wait_for_output(const std::string& text) const;

 private:
  TempDir folder_;
  int pid_ = 0;
  std::optional<int> status_;
};

std::string rhea_program();
std::string launch_script();
std::vector<nlohmann::json> read_metrics(const fs::path& folder);

/// The program on a tiny model, and the variables that make it one of two ranks.
Strings train_command(const TempDir& folder, const std::string& device, int steps);
Strings as_rank(int rank, int port);

/// Inside on_ranks: a folder that all ranks see.
fs::path shared_folder();

/// Runs the current test again as `ranks` processes, in each of which `body` runs. Call it once in a test.
void on_ranks(int ranks, const std::function<void(const std::shared_ptr<World>&)>& body);

}  // namespace rhea::test
