#include "rhea/framework/base/watchdog.h"

#include "rhea/framework/base/error.h"

namespace rhea {

Watchdog::Watchdog(Handler handler, std::function<bool()> has_progressed)
    : handler_(std::move(handler)),
      has_progressed_(std::move(has_progressed)),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

void Watchdog::arm(Limit limit, bool may_hurry) {
  const std::scoped_lock lock(mutex_);
  limit_ = std::move(limit);
  may_hurry_ = may_hurry;
  since_ = Clock::now();
}

void Watchdog::hurry(Limit limit) {
  const std::scoped_lock lock(mutex_);
  hurried_limit_ = std::move(limit);
  hurried_since_ = Clock::now();
}

void Watchdog::disarm() {
  const std::scoped_lock lock(mutex_);
  limit_.reset();
  if (expired_) disarmed_.notify_all();
}

void Watchdog::check() {
  const std::scoped_lock lock(mutex_);
  if (expired_) throw Error(*expired_);
}

bool Watchdog::is_disarmed_within(double seconds) {
  std::unique_lock lock(mutex_);
  return disarmed_.wait_for(lock, std::chrono::duration<double>(seconds), [&] { return !limit_; });
}

void Watchdog::watch(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kPause(200);
  std::unique_lock lock(mutex_);
  const auto expire = [&](const Limit& limit, Clock::time_point since) {
    if (Clock::now() - since > std::chrono::duration<double>(limit.seconds)) expired_ = limit.message;
  };
  while (!expired_) {
    disarmed_.wait_for(lock, stop, kPause, [] { return false; });
    if (stop.stop_requested()) return;
    if (has_progressed_()) since_ = Clock::now();
    if (limit_) expire(*limit_, since_);
    if (limit_ && may_hurry_ && hurried_limit_) expire(*hurried_limit_, std::max(since_, hurried_since_));
  }
  const std::string message = *expired_;
  lock.unlock();
  handler_(message);
}

}  // namespace rhea
