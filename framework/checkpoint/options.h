#pragma once

#include "rhea/framework/checkpoint/folder.h"
#include "rhea/framework/config/schema.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea {

struct CheckpointOptions {
  Toggle enable = Toggle::kAuto;
  std::string folder = "checkpoint";
  bool is_folder_named = false;  ///< Not an option. If not, a command that reads weights takes the last run's folder.
  int64_t interval = 500, keep_latest_k = 10, keep_every = 0;
  bool async = false;
  int64_t load_step = -1;
  bool is_load_step_an_override = false;  ///< Not an option. A command that reads weights then takes that very step.
  bool skip_damaged = false;
  Strings exclude_from_loading, allow_changes;
  std::string initial_load_path;
  bool initial_load_model_only = true, initial_load_in_hf = false;
  bool last_save_model_only = false, last_save_in_hf = false;
  at::ScalarType export_dtype = at::kFloat;
  double timeout_seconds = 3600;

  void describe(Schema& s);

  /// Whether the run saves as it goes and resumes, and whether it at least saves when it ends.
  bool resumes() const { return enable == Toggle::kOn; }
  bool saves() const { return enable != Toggle::kOff; }

  bool is_due(int64_t step) const {
    return resumes() && (step % interval == 0 || (keep_every > 0 && step % keep_every == 0));
  }

  /// Whether allow_changes has this dotted key or a section of it, with or without the first word.
  bool allows_change_of(const std::string& key) const;
};

}  // namespace rhea
