#pragma once

#include "rhea/framework/checkpoint/folder.h"
#include "rhea/framework/config/schema.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea {

struct CheckpointOptions {
  bool enable = false;
  std::string folder = "checkpoint";
  int64_t interval = 500, keep_latest_k = 10, load_step = -1;
  bool async = false;
  Strings exclude_from_loading;
  std::string initial_load_path;
  bool initial_load_model_only = true, initial_load_in_hf = false;
  bool last_save_model_only = false, last_save_in_hf = false;
  at::ScalarType export_dtype = at::kFloat;
  double timeout_seconds = 3600;
  bool skip_damaged = false;
  int64_t keep_every = 0;

  bool is_due(int64_t step) const { return step % interval == 0 || (keep_every > 0 && step % keep_every == 0); }

  void describe(Schema& s);

  /// The step's folder that initial_load_path names, itself or as the newest in a checkpoint or dump folder.
  /// An error calls that path `key`.
  fs::path initial_checkpoint(std::string_view key = kInitialPathKey) const;
  static constexpr std::string_view kInitialPathKey = "checkpoint.initial_load_path";
};

}  // namespace rhea
