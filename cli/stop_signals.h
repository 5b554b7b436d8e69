#pragma once

#include <semaphore.h>

#include <atomic>
#include <csignal>
#include <map>
#include <thread>

namespace rhea {
class Trainer;
}

namespace rhea::cli {

/// While it lives, SIGTERM, SIGINT, SIGHUP and SIGUSR1 ask the trainer, which must outlive it, to stop. A second Ctrl-C
/// goes to the handler from before, and so does any signal in a forked child. The command and the Python package both
/// use it.
class StopSignals {
 public:
  explicit StopSignals(Trainer& trainer);
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  /// The last signal that has come, or 0. Ctrl-C outranks the others.
  int received() const { return first_interrupt_ != 0 ? SIGINT : received_.load(); }

  /// Until a StopSignals is made, keeps a scheduler's SIGUSR1 for it. Other signals still end a job that is starting.
  static void keep_early_warning();

 private:
  static void handle(int number);

  Trainer& trainer_;
  sem_t wake_{};
  std::atomic<int> received_ = 0;
  std::atomic<time_t> first_interrupt_ = 0;
  int process_;
  StopSignals* outer_;
  std::map<int, struct sigaction> before_;
  std::thread thread_;
};

}  // namespace rhea::cli
