#include "rhea/framework/checkpoint/folder.h"

#include <algorithm>
#include <charconv>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

constexpr std::string_view kStep = "step-", kUnfinished = ".unfinished";

std::vector<int64_t> steps_named(const fs::path& folder, std::string_view suffix) {
  std::vector<int64_t> steps;
  std::error_code problem;
  for (const auto& entry : fs::directory_iterator(folder, problem)) {
    const std::string name = entry.path().filename();
    int64_t step = -1;
    if (name.starts_with(kStep)) std::from_chars(name.data() + kStep.size(), name.data() + name.size(), step);
    if (step >= 0 && name == str(kStep, step, suffix)) steps.push_back(step);
  }
  if (problem && problem != std::errc::no_such_file_or_directory && problem != std::errc::not_a_directory)
    throw InputError("cannot list ", quote(folder.string()), ": ", problem.message());
  std::ranges::sort(steps);
  return steps;
}

}  // namespace

fs::path CheckpointFolder::of_step(int64_t step) const { return path_ / str(kStep, step); }
fs::path CheckpointFolder::unfinished(int64_t step) const { return path_ / str(kStep, step, kUnfinished); }
fs::path CheckpointFolder::wound_back_to(int64_t step) const { return path_ / str("wound-back-to-", step); }
std::vector<int64_t> CheckpointFolder::steps() const { return steps_named(path_, ""); }

std::vector<int64_t> CheckpointFolder::steps_up_to_current(int64_t load_step) const {
  std::vector<int64_t> all = steps();
  if (load_step < 0 || (!all.empty() && fs::exists(wound_back_to(load_step)))) return all;
  require_step(load_step);
  std::erase_if(all, [&](int64_t step) { return step > load_step; });
  return all;
}

void CheckpointFolder::require_step(int64_t step) const {
  const std::vector<int64_t> all = steps();
  if (std::ranges::count(all, step) > 0) return;
  Strings names;
  for (const int64_t other : all) names.push_back(std::to_string(other));
  throw InputError("checkpoint.load_step is ", step, ", but there is no ", of_step(step).string(), ". ",
                   all.empty() ? "The folder has no checkpoint." : str("The saved steps are ", join(names), "."));
}

void CheckpointFolder::remove_unfinished() const {
  std::error_code ignored;  // The next save will meet the same problem, and report it.
  for (const int64_t step : steps_named(path_, kUnfinished)) fs::remove_all(unfinished(step), ignored);
}

fs::path CheckpointFolder::supersede_after(int64_t step) const {
  fs::path archive = next_numbered(path_ / "superseded");
  for (const int64_t other : steps()) {
    if (other <= step) continue;
    fs::create_directories(archive);
    rename_durably(of_step(other), archive / of_step(other).filename());
  }
  return archive;
}

void CheckpointFolder::publish(int64_t step) const {
  supersede_after(step - 1);
  rename_durably(unfinished(step), of_step(step));
}

bool CheckpointFolder::is_kept_for_good(int64_t step) const { return fs::exists(of_step(step) / "keep"); }

void CheckpointFolder::keep_for_good(int64_t step) const {
  if (!is_kept_for_good(step)) write_durably(of_step(step) / "keep", "");
}

void CheckpointFolder::keep_latest(int64_t count) const {
  std::vector<int64_t> all = steps();
  for (const int64_t step : all) {
    if (keep_every_ > 0 && step % keep_every_ == 0) keep_for_good(step);
  }
  std::erase_if(all, [&](int64_t step) { return is_kept_for_good(step); });
  for (int64_t i = 0; count > 0 && i < std::ssize(all) - count; ++i)
    rename_durably(of_step(all[i]), unfinished(all[i]));
  remove_unfinished();
}

}  // namespace rhea
