#pragma once

#include "rhea/framework/checkpoint/reader.h"
#include "rhea/framework/config/value.h"

namespace rhea {

struct ExportOptions {
  at::ScalarType dtype = at::kFloat;
  fs::path assets;  ///< The folder with the tokenizer. By default, the run's, or else that of its data.
  int64_t most_bytes_per_file = 5'000'000'000;
  bool takes_evaluated = true;          ///< The weights that validation sees, where they are not training's.
  std::vector<fs::path> averaged_with;  ///< Other checkpoints of the model. Each tensor is then the mean of all.

  // For a checkpoint of LoRA's adapters, which by default are merged into their base.
  bool as_adapter = false;    ///< Writes peft's folder instead.
  std::string base_path;      ///< lora.base_path.
  bool may_run_code = false;  ///< The model is built for its names and shapes, perhaps by its folder's own code.
};

/// Throws InputError if a model with this resolved section could not be exported.
void check_exportable(const Value& model);

/// Writes a folder that transformers loads, holding one tensor in memory at a time. The folder appears only when it is
/// complete; `make_way` is called just before that. Returns a line for the user.
std::string export_hf(
    CheckpointReader& checkpoint, const fs::path& folder, const ExportOptions& options,
    const std::function<void()>& make_way = [] {});

/// Whether `folder` holds just what export_hf() would write.
bool is_export_of(const fs::path& folder, const CheckpointReader& checkpoint, const ExportOptions& options);

/// Removes what killed exports to `folder` have left beside it.
void remove_unfinished_exports(const fs::path& folder);

}  // namespace rhea
