#include "rhea/framework/metrics/writers.h"

#include <cstring>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfigFile = "config.yaml";
constexpr const char* kMetricsFile = "metrics.jsonl";

void set_aside_earlier_run(const fs::path& folder) {
  int number = 1;
  while (fs::exists(folder / "previous" / std::to_string(number))) ++number;
  const fs::path archive = folder / "previous" / std::to_string(number);
  for (const char* name : {kConfigFile, kMetricsFile}) {
    if (!fs::is_regular_file(folder / name)) continue;
    fs::create_directories(archive);
    fs::rename(folder / name, archive / name);
  }
}

}  // namespace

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
}

RunFolder::RunFolder(const fs::path& folder, const std::string& resolved_config) : path_(folder / kMetricsFile) {
  const std::string complaint = str("cannot write to job.dump_folder ", quote(folder.string()), ": ");
  try {
    fs::create_directories(folder);
    set_aside_earlier_run(folder);
  } catch (const fs::filesystem_error& error) {
    throw InputError(complaint, error.code().message());
  }
  std::ofstream config(folder / kConfigFile);
  config << resolved_config << '\n' << std::flush;
  if (config) file_.open(path_);
  if (!file_.is_open()) throw InputError(complaint, std::strerror(errno));
}

void RunFolder::on_metrics(const StepMetrics& m) {
  // The library writes a non-finite number as null.
  nlohmann::ordered_json line{{"step", m.step},
                              {"loss", m.loss},
                              {"grad_norm", m.grad_norm},
                              {"lr", m.lr},
                              {"loss_scale", m.loss_scale},
                              {"skipped", m.skipped},
                              {"tokens", m.tokens},
                              {"step_ms", m.step_ms},
                              {"tokens_per_s", m.tokens_per_s},
                              {"mfu", m.mfu},
                              {"peak_gib", m.peak_gib}};
  if (!m.expert_load.empty()) {
    line.update({{"expert_imbalance", m.expert_imbalance},
                 {"dropped_choices", m.dropped_choices},
                 {"expert_load", m.expert_load}});
  }
  for (const auto& [key, value] : m.extra) line[key] = value;
  file_ << line.dump() << '\n' << std::flush;
  if (!file_) throw Error("cannot write to ", quote(path_.string()), ": ", std::strerror(errno));
}

}  // namespace rhea
