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
  void arm(double seconds, std::string message);
  void disarm();

  /// Throws the message if the time has run out.
  void check();

 private:
  void watch();

  Handler handler_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::chrono::steady_clock::time_point> deadline_;
  std::string message_;
  bool expired_ = false, stopping_ = false;
  std::thread thread_;
};

}  // namespace rhea
