#include "rhea/framework/base/watchdog.h"

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

using Clock = std::chrono::steady_clock;

Clock::time_point after(double seconds) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

}  // namespace

Watchdog::Watchdog(Handler handler) : handler_(std::move(handler)), thread_([this] { watch(); }) {}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Watchdog::arm(double seconds, std::string message, bool may_hurry) {
  const std::scoped_lock lock(mutex_);
  if (expired_) return;
  may_hurry_ = may_hurry;
  deadline_ = after(seconds);
  message_ = std::move(message);
  shorten();
}

void Watchdog::hurry(double seconds, std::string message) {
  const std::scoped_lock lock(mutex_);
  if (expired_) return;
  hurried_seconds_ = seconds;
  hurried_message_ = std::move(message);
  shorten();
}

void Watchdog::shorten() {
  if (deadline_ && may_hurry_ && hurried_seconds_ && after(*hurried_seconds_) < *deadline_) {
    deadline_ = after(*hurried_seconds_);
    message_ = hurried_message_;
  }
  changed_.notify_one();
}

void Watchdog::disarm() {
  const std::scoped_lock lock(mutex_);
  deadline_.reset();
}

void Watchdog::check() {
  const std::scoped_lock lock(mutex_);
  if (expired_) throw Error(message_);
}

void Watchdog::watch() {
  std::unique_lock lock(mutex_);
  while (!stopping_ && !expired_) {
    if (const auto deadline = deadline_; !deadline) {
      changed_.wait(lock);
    } else if (Clock::now() < *deadline) {
      changed_.wait_until(lock, *deadline);
    } else {
      expired_ = true;
    }
  }
  lock.unlock();
  if (expired_) handler_(message_);
}

}  // namespace rhea
