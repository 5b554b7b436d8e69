#include "rhea/framework/train/callbacks/progress_log.h"

#include <iomanip>

namespace rhea {

void ProgressLog::on_metrics(const StepMetrics& m) {
  const double seconds_left = static_cast<double>(std::max<int64_t>(total_steps_ - m.step, 0)) * m.step_ms / 1000;
  const auto width = static_cast<int>(std::to_string(total_steps_).size());
  logger_->info(
      "step ", std::setw(width), m.step, "/", total_steps_, "  loss ", std::setw(7), fixed(m.loss, 4), "  grad_norm ",
      std::setw(7), fixed(m.grad_norm, 4), "  tokens/s ", with_commas(std::llround(m.tokens_per_s)), "  mfu ",
      std::isnan(m.mfu) ? "n/a" : fixed(100 * m.mfu, 1) + "%", "  memory ", fixed(m.peak_gib, 2), " GiB  left ",
      format_duration(seconds_left), m.loss_scale != 1 ? "  scale " + fixed(m.loss_scale, 0) : "",
      m.skipped > 0 ? str("  skipped ", m.skipped) : "",
      m.expert_load.empty() ? "" : "  imbalance " + fixed(m.expert_imbalance, 2),
      m.dropped_choices > 0 ? str("  dropped ", m.dropped_choices) : "");
  for (const auto& [key, value] : m.extra) {
    if (key == "val_loss")
      logger_->info("step ", std::setw(width), m.step, "/", total_steps_, "  val_loss ", fixed(value, 4));
  }
}

}  // namespace rhea
