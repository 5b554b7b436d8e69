#pragma once

#include "rhea/framework/checkpoint/writer.h"
#include "rhea/framework/hugging_face/export.h"
#include "rhea/framework/train/step.h"

namespace rhea {

/// A run's checkpoints: where it starts from, and what it saves. Every rank makes the same calls.
class Checkpoints {
 public:
  Checkpoints(const Options& options, TrainStep& step, std::string data_summary, World& world, Logger& logger);

  /// Loads the run's own checkpoint, or else the initial one, or nothing.
  Progress restore();

  /// Does nothing if this step is already saved.
  void save(const Progress& progress);

  /// Throws the failure of a save in the background; wait() first lets it end.
  void poll();
  void wait();

  /// Writes a saved step to hf/.
  void export_step(int64_t step);

 private:
  std::optional<fs::path> own_checkpoint();
  std::optional<fs::path> choose_own() const;
  Strings changes_since(const CheckpointReader& checkpoint) const;
  bool is_restart_of(const CheckpointReader& checkpoint) const;
  Progress resume(const fs::path& path);
  Progress start_from_initial();

  const Options& options_;
  Model& model_;
  std::string data_summary_;
  World& world_;
  Logger& logger_;
  CheckpointFolder folder_;
  State state_;
  int64_t saved_step_ = -1;
  std::optional<CheckpointWriter> writer_;
};

/// Exports to hf/ in the dump folder, and returns what export_hf does. An earlier export moves to previous/<n>/.
std::string export_to_run_folder(CheckpointReader& checkpoint, const fs::path& run, const ExportOptions& options);

}  // namespace rhea
