#include "rhea/framework/train/callbacks/progress_log.h"

#include <iomanip>

#include "rhea/framework/inference/evaluation.h"

namespace rhea {
namespace {

/// For a mixture, from the entry that has been read least to the one that has been read most.
std::string epochs_read(const DataSource& data, int64_t samples) {
  std::vector<double> epochs;
  const auto add = [&](int64_t read, int64_t size) {
    epochs.push_back(static_cast<double>(read) / static_cast<double>(size));
  };
  for (const DataBookmark& bookmark : data.bookmarks(samples)) add(bookmark.next, bookmark.epoch_size);
  if (const auto size = data.epoch_size(); epochs.empty() && size) add(samples, *size);
  if (epochs.empty()) return "";
  const auto [least, most] = std::ranges::minmax(epochs);
  return str("  epochs ", fixed(least, 3), epochs.size() > 1 ? "-" + fixed(most, 3) : "");
}

}  // namespace

void ProgressLog::on_metrics(const StepMetrics& m) {
  const double seconds_left = static_cast<double>(std::max<int64_t>(total_steps_ - m.step, 0)) * m.step_ms / 1000;
  const auto width = static_cast<int>(std::to_string(total_steps_).size());
  logger_->info(
      "step ", std::setw(width), m.step, "/", total_steps_, "  loss ", std::setw(7), fixed(m.loss, 4), "  grad_norm ",
      std::setw(7), fixed(m.grad_norm, 4), "  tokens/s ", with_commas(std::llround(m.tokens_per_s)), "  mfu ",
      std::isnan(m.mfu) ? "n/a" : fixed(100 * m.mfu, 1) + "%", "  memory ", fixed(m.peak_gib, 2), " GiB  left ",
      format_duration(seconds_left), data_ ? epochs_read(*data_, m.samples) : "",
      m.loss_scale != 1 ? "  scale " + fixed(m.loss_scale, 0) : "", m.skipped > 0 ? str("  skipped ", m.skipped) : "",
      m.spikes > 0 ? str("  spikes ", m.spikes.value_or(0)) : "",
      m.expert_load.empty() ? "" : "  imbalance " + fixed(m.expert_imbalance, 2),
      m.dropped_choices > 0 ? str("  dropped ", m.dropped_choices) : "");
  for (const std::string& line : evaluation_lines(m.extra))
    logger_->info("step ", std::setw(width), m.step, "/", total_steps_, "  ", line);
}

}  // namespace rhea
