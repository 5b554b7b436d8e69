#include "rhea/framework/train/callbacks/run_folder.h"

#include <cstring>

#include "rhea/framework/base/json.h"
#include "rhea/framework/metrics/step_metrics.h"

namespace rhea {
namespace {

/// The lines of a metrics file up to those of a step. The later ones include any that a kill has cut short.
struct KeptLines {
  int64_t bytes = 0;
  std::string own;  // The last of them, if it is that step's.
};

KeptLines lines_up_to(const fs::path& path, int64_t step) {
  std::ifstream file(path, std::ios::binary);
  KeptLines kept;
  for (std::string line; std::getline(file, line) && !file.eof(); kept.bytes += std::ssize(line) + 1) {
    const Json entry = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!entry.is_object() || entry.value("step", Json()) > step) break;
    kept.own = entry.value("step", Json()) == step ? line : "";
  }
  return kept;
}

/// Moves all but the first `kept` bytes to the archive.
void wind_back(const fs::path& path, int64_t kept, const fs::path& archive) {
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
    : path_(fs::absolute(folder) / "metrics.jsonl"), last_step_(steps_taken) {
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
    const KeptLines kept = lines_up_to(path_, steps_taken);
    wind_back(path_, kept.bytes, archive);
    last_line_bytes_ = kept.own.empty() ? 0 : std::ssize(kept.own) + 1;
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

std::string logged_line(const fs::path& folder, int64_t step) {
  return lines_up_to(folder / "metrics.jsonl", step).own;
}

// A step that is delivered again has gained values, and its new line takes the place of the old.
void RunFolder::on_metrics(const StepMetrics& metrics) {
  if (std::exchange(last_step_, metrics.step) == metrics.step && last_line_bytes_ > 0)
    fs::resize_file(path_, fs::file_size(path_) - last_line_bytes_);
  const std::string line = json_line_of(metrics) + '\n';
  last_line_bytes_ = std::ssize(line);
  file_ << line << std::flush;
  if (!file_) throw Error("cannot write to ", quote(path_.string()), ": ", std::strerror(errno));
}

}  // namespace rhea
