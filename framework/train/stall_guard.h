#pragma once

#include "rhea/framework/base/watchdog.h"
#include "rhea/framework/train/options.h"

namespace rhea {

/// Ends a multi-rank job that has stalled, and stops this rank from waiting for the others once it has failed itself.
class StallGuard {
 public:
  /// What the job waits for decides how long that may take.
  enum class Wait : uint8_t { kForStart, kForStep, kForDisk };

  /// `on_stall` runs on another thread. Without one the world is abandoned, so that the waiting call throws.
  StallGuard(const Options& options, World& world, const Watchdog::Handler& on_stall);

  /// Runs `action` under the time limit. `step` is the last one that is known to have finished.
  void run(Wait wait, int64_t step, const std::function<void()>& action);

  /// Inside run(): starts the time limit again.
  void renew(Wait wait, int64_t step);

  /// Throws if the time has run out. Collectives were then aborted, and have left nonsense behind.
  void check() { watchdog_.check(); }

  /// After a request to stop, which a launcher also sends when a rank has died: waits for only a few more steps' time.
  /// `step_seconds` is NaN if it is not known yet. Any thread may call it.
  void hurry(double step_seconds);

 private:
  const Options& options_;
  World& world_;
  Watchdog watchdog_;
};

}  // namespace rhea
