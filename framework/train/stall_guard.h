#pragma once

#include "rhea/framework/base/watchdog.h"
#include "rhea/framework/job/options.h"
#include "rhea/framework/runtime/heartbeat.h"

namespace rhea {

/// Ends a multi-rank job that has stalled, and stops this rank from waiting for the others once it has failed itself.
class StallGuard {
 public:
  /// What the job waits for decides how long that may take.
  enum class Wait : uint8_t { kForStart, kForStep, kForDisk };

  /// The handlers are those of TrainerParts.
  StallGuard(const Options& options, World& world, at::Device device, const Watchdog::Handler& on_stall,
             const Watchdog::Handler& on_hang);

  /// Runs `action` under the time limit. `step` is the last one that is known to have finished. Calls may nest.
  void run(Wait wait, int64_t step, const std::function<void()>& action);

  /// Inside run(): starts the time limit again.
  void renew(Wait wait, int64_t step);

  /// The same for the moment when the device gets to this point of its work. So the limit is for one pass, however many
  /// a step has.
  void renew_on_device() const { heartbeat_.queue(); }

  /// Throws if the time has run out. Collectives were then aborted, and have left nonsense behind.
  void check() { watchdog_.check(); }

  /// After a request to stop, which a launcher also sends when a rank has died: waits only a few times as long as the
  /// slowest step so far. The first steps, whose length nobody knows, keep their limit. Any thread may call it.
  void hurry(double slowest_step_seconds);

 private:
  const Options& options_;
  World& world_;
  std::optional<Wait> running_;
  Heartbeat heartbeat_;
  Watchdog watchdog_;
};

}  // namespace rhea
