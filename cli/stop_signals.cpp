#include "stop_signals.h"

#include <unistd.h>

#include <ctime>

#include "rhea/framework/train/trainer.h"

namespace rhea::cli {
namespace {

std::atomic<StopSignals*> innermost = nullptr;
std::atomic<bool> was_warned_early = false;

}  // namespace

void StopSignals::keep_early_warning() {
  std::signal(SIGUSR1, [](int /*number*/) { was_warned_early = true; });
}

void StopSignals::handle(int number) {
  StopSignals* self = innermost;
  if (self == nullptr) return;
  // One Ctrl-C can arrive twice: from the terminal, and again from the launcher.
  time_t earlier = 0;
  const bool is_second_interrupt = number == SIGINT &&
                                   !self->first_interrupt_.compare_exchange_strong(earlier, time(nullptr)) &&
                                   time(nullptr) - earlier > 1;
  if (is_second_interrupt || getpid() != self->process_) {
    while (self->outer_ != nullptr) self = self->outer_;
    sigaction(number, &self->before_.find(number)->second, nullptr);
    raise(number);
    return;
  }
  for (; self != nullptr; self = self->outer_) {
    self->received_ = number;
    self->trainer_.request_stop_from_handler();  // At once, since the thread may get no core for some steps.
    sem_post(&self->wake_);
  }
}

StopSignals::StopSignals(Trainer& trainer) : trainer_(trainer), process_(getpid()), outer_(innermost) {
  sem_init(&wake_, 0, 0);
  for (const int number : {SIGTERM, SIGINT, SIGHUP, SIGUSR1}) sigaction(number, nullptr, &before_[number]);
  innermost = this;
  struct sigaction action{};
  action.sa_handler = handle;
  action.sa_flags = SA_RESTART;
  for (const auto& [number, before] : before_) {
    if (number != SIGHUP || before.sa_handler != SIG_IGN) sigaction(number, &action, nullptr);  // nohup holds.
  }
  if (was_warned_early.exchange(false)) handle(SIGUSR1);
  thread_ = std::thread([this] {
    while (sem_wait(&wake_) != 0) continue;
    if (received_ != 0) trainer_.request_stop();
  });
}

StopSignals::~StopSignals() {
  for (const auto& [number, before] : before_) sigaction(number, &before, nullptr);
  innermost = outer_;
  sem_post(&wake_);
  thread_.join();
  sem_destroy(&wake_);
}

}  // namespace rhea::cli
