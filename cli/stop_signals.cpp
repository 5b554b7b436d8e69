#include "stop_signals.h"

#include <semaphore.h>

#include <atomic>
#include <csignal>
#include <ctime>

namespace rhea::cli {
namespace {

sem_t wake;
std::atomic<bool> signalled = false;
std::atomic<time_t> first_interrupt = 0;

void handle(int number) {
  // One Ctrl-C can arrive twice: from the terminal, and again from the launcher.
  time_t earlier = 0;
  if (number == SIGINT && !first_interrupt.compare_exchange_strong(earlier, time(nullptr)) &&
      time(nullptr) - earlier > 1) {
    std::_Exit(128 + SIGINT);
  }
  signalled = true;
  sem_post(&wake);
}

}  // namespace

StopSignals::StopSignals(std::function<void()> stop) {
  sem_init(&wake, 0, 0);
  struct sigaction action{};
  action.sa_handler = handle;
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGTERM, SIGINT, SIGHUP, SIGUSR1}) {
    struct sigaction before{};
    sigaction(number, nullptr, &before);
    if (number != SIGHUP || before.sa_handler != SIG_IGN) sigaction(number, &action, nullptr);  // nohup holds.
  }
  thread_ = std::thread([stop = std::move(stop)] {
    while (sem_wait(&wake) != 0) continue;
    if (signalled) stop();
  });
}

// The handlers stay: a job that has saved and is leaving should not be reported as killed.
StopSignals::~StopSignals() {
  sem_post(&wake);
  thread_.join();
}

}  // namespace rhea::cli
