#include "rhea/framework/train/stall_guard.h"

namespace rhea {

StallGuard::StallGuard(const Options& options, World& world, const Watchdog::Handler& on_stall)
    : options_(options),
      world_(world),
      watchdog_(on_stall ? on_stall : [&world](const std::string& /*message*/) { world.abandon(); }) {}

void StallGuard::run(Wait wait, int64_t step, const std::function<void()>& action) {
  renew(wait, step);
  try {
    action();
    watchdog_.disarm();
  } catch (const std::exception&) {
    watchdog_.disarm();
    world_.abandon();
    watchdog_.check();  // A stall explains the failure better than the aborted collective does.
    throw;
  }
}

void StallGuard::renew(Wait wait, int64_t step) {
  constexpr double kGrace = 1;  // Lets the rendezvous, which can name the missing rank, speak first.
  if (world_.launch().world_size == 1) return;
  auto [limit, key] = std::pair(options_.comm.train_timeout_seconds, "comm.train_timeout_seconds");
  if (wait == Wait::kForStart)
    std::tie(limit, key) = std::pair(options_.comm.init_timeout_seconds, "comm.init_timeout_seconds");
  if (wait == Wait::kForDisk)
    std::tie(limit, key) = std::pair(options_.checkpoint.timeout_seconds, "checkpoint.timeout_seconds");
  watchdog_.arm(limit + kGrace,
                str("no progress for ", limit, " s (", key, ") after step ", step, ": a rank has died or stalled"),
                /*may_hurry=*/wait != Wait::kForDisk);
}

void StallGuard::hurry(double step_seconds) {
  constexpr double kLeast = 10;
  constexpr double kWhileUnknown = 25;  // torchrun kills 30 s after its signal.
  watchdog_.hurry(std::isnan(step_seconds) ? kWhileUnknown : std::max(kLeast, 3 * step_seconds),
                  "asked to stop, but another rank has died or stalled, so this step cannot be saved");
}

}  // namespace rhea
