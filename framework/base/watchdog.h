#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

namespace rhea {

/// Notices from its own thread that a job has stalled. NCCL's own watchdog cannot see collectives in a replayed graph.
class Watchdog {
 public:
  using Handler = std::function<void(const std::string& message)>;

  struct Limit {
    double seconds;
    std::string message;
  };

  /// `has_progressed` is asked a few times a second. Each time that it says yes, the limit starts again.
  Watchdog(Handler handler, std::function<bool()> has_progressed);

  /// Calls the handler with the limit's message, once, unless there is progress or another call in time.
  void arm(Limit limit, bool may_hurry);
  void disarm();

  /// From now on this limit holds too, for the waits that may be hurried. Any thread may call it.
  void hurry(Limit limit);

  /// Throws the message if the time has run out.
  void check();

  /// For the handler: whether the wait is disarmed within that time.
  bool is_disarmed_within(double seconds);

 private:
  using Clock = std::chrono::steady_clock;

  void watch(const std::stop_token& stop);

  Handler handler_;
  std::function<bool()> has_progressed_;
  std::mutex mutex_;
  std::condition_variable_any disarmed_;
  std::optional<Limit> limit_, hurried_limit_;
  Clock::time_point since_, hurried_since_;
  bool may_hurry_ = false;
  std::optional<std::string> expired_;
  std::jthread thread_;
};

}  // namespace rhea
