#pragma once

#include "rhea/framework/checkpoint/writer.h"
#include "rhea/framework/hugging_face/export.h"
#include "rhea/framework/train/data_progress.h"
#include "rhea/framework/train/deferred_error.h"
#include "rhea/framework/train/step.h"

namespace rhea {

/// A run's checkpoints: where it starts from, and what it saves. Every rank makes the same calls.
class Checkpoints {
 public:
  /// The failure of a save in the background goes to `errors`, so that the run tries once more before it ends.
  Checkpoints(const Options& options, TrainStep& step, DataProgress data, World& world, Logger& logger,
              DeferredError& errors);

  /// Loads the run's own checkpoint, or else the initial one, or nothing. Then it starts the optimizer.
  Progress restore();

  /// Does nothing if this step is already saved. Throws, and saves nothing, if the state is not finite.
  /// After a skipped step the run may have diverged, so such a save takes no other checkpoint's place.
  void save(const Progress& progress, bool was_skipped);

  /// Notices the failure of a save in the background; wait() first lets it end.
  void poll();
  void wait();

  /// Writes a saved step to hf/, unless that holds it already.
  void export_step(int64_t step);

  /// The newest step that this run has saved or resumed from, or 0.
  int64_t saved_step() const { return std::max<int64_t>(saved_step_, 0); }

 private:
  Shape own_candidates();
  void leave_resumed_step();
  Progress resume_own(const Shape& candidates);
  Strings changes_since(const CheckpointReader& checkpoint) const;
  Strings parts_to_exclude(const CheckpointReader& checkpoint) const;
  void require_finite_state(int64_t step) const;
  CheckpointReader open(const fs::path& path) const;
  Progress resume(const fs::path& path);
  Progress start_from_initial();
  void load_if_saved(CheckpointReader& reader, const std::string& prefix, const std::string& what);

  const Options& options_;
  Model& model_;
  Optimizer& optimizer_;
  DataProgress data_;
  World& world_;
  Logger& logger_;
  DeferredError& errors_;
  CheckpointFolder folder_;
  State state_;
  State evaluated_;  // Part of state_. Its tensors have memory only during a save.
  bool has_optimizer_state_ = false;
  int64_t saved_step_ = -1;
  std::optional<int64_t> resumed_step_;  // From the run's own checkpoint, until the first save.
  std::optional<CheckpointWriter> writer_;
};

/// Exports to hf/ in the dump folder, and returns what export_hf does. An earlier export moves to previous/<n>/.
std::string export_to_run_folder(CheckpointReader& checkpoint, const fs::path& run, const ExportOptions& options);

}  // namespace rhea
