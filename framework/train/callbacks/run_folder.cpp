#include "rhea/framework/train/callbacks/run_folder.h"

#include <cstring>

#include "rhea/framework/base/json.h"

namespace rhea {
namespace {

/// Moves the lines after those of `step` to the archive, among them any that a kill has cut short.
void wind_back(const fs::path& path, int64_t step, const fs::path& archive) {
  std::ifstream file(path, std::ios::binary);
  int64_t kept = 0;
  for (std::string line; std::getline(file, line) && !file.eof(); kept += std::ssize(line) + 1) {
    const Json entry = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!entry.is_object() || entry.value("step", Json()) > step) break;
  }
  if (kept == 0) return set_aside(path, archive);
  const File whole = File::open(path);
  if (kept == whole.size()) return;
  fs::create_directories(archive);
  write_durably(archive / path.filename(), whole.read(kept, whole.size() - kept));
  fs::resize_file(path, kept);
}

}  // namespace

void set_aside(const fs::path& path, const fs::path& archive) {
  if (!fs::exists(path)) return;
  fs::create_directories(archive);
  fs::rename(path, archive / path.filename());
}

RunFolder::RunFolder(const fs::path& folder, const std::string& resolved_config, int64_t steps_taken,
                     const fs::path& events)
    : path_(folder / "metrics.jsonl") {
  const std::string complaint = str("cannot write to job.dump_folder ", quote(folder.string()), ": ");
  try {
    // The config is replaced in one step, since a restart may be reading it.
    const fs::path archive = next_numbered(folder / "previous");
    const fs::path config = folder / "config.yaml";
    const fs::path fresh = folder / "config.yaml.unfinished";
    fs::remove(fresh);
    write_durably(fresh, resolved_config + '\n');
    if (fs::exists(config)) {
      fs::create_directories(archive);
      fs::copy_file(config, archive / config.filename());
    }
    rename_durably(fresh, config);
    wind_back(path_, steps_taken, archive);
    std::error_code missing;
    for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(events, missing), {})) {
      if (steps_taken == 0 && file.extension() == ".rhea") set_aside(file, archive / "tb");
    }
  } catch (const fs::filesystem_error& error) {
    throw InputError(complaint, error.code().message());
  }
  file_.open(path_, std::ios::app);
  if (!file_.is_open()) throw InputError(complaint, std::strerror(errno));
}

std::string json_line_of(const StepMetrics& m) {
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
  if (m.spikes) line["spikes"] = *m.spikes;
  for (const auto& [key, value] : m.from_model) line[key] = value;
  for (const auto& [key, value] : m.extra) line[key] = value;
  return line.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void RunFolder::on_metrics(const StepMetrics& metrics) {
  file_ << json_line_of(metrics) << '\n' << std::flush;
  if (!file_) throw Error("cannot write to ", quote(path_.string()), ": ", std::strerror(errno));
}

}  // namespace rhea
