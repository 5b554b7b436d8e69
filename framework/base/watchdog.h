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

  explicit Watchdog(Handler handler);
  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  /// Calls the handler with `message`, once, unless arm() or disarm() is called again in time.
  void arm(double seconds, std::string message, bool may_hurry = true);
  void disarm();

  /// From now on no wait that may be hurried takes longer than this, the current one included. Any thread may call it.
  void hurry(double seconds, std::string message);

  /// Throws the message if the time has run out.
  void check();

 private:
  void watch();
  void shorten();

  Handler handler_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::chrono::steady_clock::time_point> deadline_;
  std::string message_, hurried_message_;
  std::optional<double> hurried_seconds_;
  bool may_hurry_ = false, expired_ = false, stopping_ = false;
  std::thread thread_;
};

}  // namespace rhea
