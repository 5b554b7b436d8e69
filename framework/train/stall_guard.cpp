#include "rhea/framework/train/stall_guard.h"

#include "rhea/framework/runtime/set_for_now.h"

namespace rhea {

StallGuard::StallGuard(const Options& options, World& world, at::Device device, const Watchdog::Handler& on_stall,
                       const Watchdog::Handler& on_hang)
    : options_(options),
      world_(world),
      heartbeat_(device),
      watchdog_(
          [this, on_stall, on_hang](const std::string& message) {
            constexpr double kSecondsToThrow = 5;
            if (on_stall) return on_stall(message);
            world_.abandon();
            if (on_hang && !watchdog_.is_disarmed_within(kSecondsToThrow)) on_hang(message);
          },
          [this] { return heartbeat_.take(); }) {}

void StallGuard::run(Wait wait, int64_t step, const std::function<void()>& action) {
  const std::optional<Wait> outer = running_;
  const auto running = set_for_now(running_, std::optional(wait));
  renew(wait, step);
  try {
    action();
  } catch (const std::exception&) {
    watchdog_.disarm();
    world_.abandon();
    watchdog_.check();  // A stall explains the failure better than the aborted collective does.
    throw;
  }
  outer ? renew(*outer, step) : watchdog_.disarm();
}

void StallGuard::renew(Wait wait, int64_t step) {
  constexpr double kGrace = 1;  // Lets the rendezvous, which can name the missing rank, speak first.
  if (world_.launch().world_size == 1 || !running_) return;
  auto [limit, key] = std::pair(options_.comm.train_timeout_seconds, "comm.train_timeout_seconds");
  if (wait == Wait::kForStart)
    std::tie(limit, key) = std::pair(options_.comm.init_timeout_seconds, "comm.init_timeout_seconds");
  if (wait == Wait::kForDisk)
    std::tie(limit, key) = std::pair(options_.checkpoint.timeout_seconds, "checkpoint.timeout_seconds");
  watchdog_.arm({limit + kGrace,
                 str("no progress for ", limit, " s (", key, ") after step ", step, ": a rank has died or stalled")},
                /*may_hurry=*/wait == Wait::kForStep);
}

void StallGuard::hurry(double slowest_step_seconds) {
  constexpr double kLeast = 10;
  if (std::isnan(slowest_step_seconds)) return;
  watchdog_.hurry({std::max(kLeast, 3 * slowest_step_seconds),
                   "asked to stop, but another rank has died or stalled, so this step cannot be saved"});
}

}  // namespace rhea
