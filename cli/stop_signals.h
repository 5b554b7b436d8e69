#pragma once

#include <functional>
#include <thread>

namespace rhea::cli {

/// While it lives, SIGTERM, SIGINT and SIGHUP call `stop`, on a thread of its own. A second Ctrl-C ends the process.
class StopSignals {
 public:
  explicit StopSignals(std::function<void()> stop);
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

 private:
  std::thread thread_;
};

}  // namespace rhea::cli
