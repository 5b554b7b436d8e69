#pragma once

#include <list>

#include "rhea/framework/base/folder_lock.h"
#include "rhea/framework/checkpoint/writer.h"
#include "rhea/framework/hugging_face/export.h"
#include "rhea/framework/job/step.h"
#include "rhea/framework/train/data_progress.h"
#include "rhea/framework/train/starting_point.h"
#include "rhea/framework/train/stop_vote.h"

namespace rhea {

/// Keeps other jobs out of a run's dump and checkpoint folders while it lives. Only rank 0 has them.
class RunLocks {
 public:
  /// Throws InputError, with the option to change, if another job has one of them.
  void acquire(const Options& options);

  /// The same if one has been lost since.
  void confirm() const;

 private:
  std::list<FolderLock> locks_;
};

/// A run's checkpoints: what it loads, and what it saves. Every rank makes the same calls.
class Checkpoints {
 public:
  /// The failure of a save in the background goes to `errors`, so that the run tries once more before it ends.
  Checkpoints(const Options& options, TrainStep& step, DataProgress data, const RunLocks& locks, World& world,
              Logger& logger, DeferredError& errors);

  /// Loads the run's own checkpoint, or else the initial one, or nothing. Then it starts the optimizer.
  Progress restore(const StartingPoint& start);

  /// How the config differs from that of the run's own checkpoint, in what is learnt.
  const std::vector<Difference>& training_changes() const { return training_changes_; }

  /// Before a new run's first step: moves what a run without checkpoints has left behind to superseded/<n>/.
  void make_way_if_new();

  /// What is special about a step that is saved.
  struct Occasion {
    bool was_skipped = false;  ///< The run may have diverged, so this save takes no other checkpoint's place.
    bool ends_run = false;     ///< Nothing is left to do, so the weights alone may be enough.
  };

  /// Does nothing if this step is already saved, or under checkpoint.enable false. Throws, and saves nothing, if the
  /// state is not finite.
  void save(const Progress& progress, Occasion occasion);

  /// Notices the failure of a save in the background; wait() first lets it end.
  void poll();
  void wait();

  /// Writes a saved step to hf/, unless that holds it already.
  void export_step(int64_t step);

  /// The newest step that this run has saved or resumed from, or 0.
  int64_t saved_step() const { return std::max<int64_t>(saved_step_, 0); }

 private:
  void leave_resumed_step();
  Progress resume_own(const Shape& candidates);
  Strings parts_to_exclude(const CheckpointReader& checkpoint, const ConfigChanges& changes) const;
  void require_finite_state(int64_t step) const;
  CheckpointReader open(const fs::path& path) const;
  Progress resume(const fs::path& path, bool is_own);
  Progress start_from(const fs::path& initial);
  void load_model(CheckpointReader& reader);
  void settle_base();
  void load_if_saved(CheckpointReader& reader, const std::string& prefix, const std::string& what);

  const Options& options_;
  Model& model_;
  Optimizer& optimizer_;
  DataProgress data_;
  const RunLocks& locks_;
  World& world_;
  Logger& logger_;
  DeferredError& errors_;
  fs::path run_folder_;  // Both are absolute, since a host program may change its working directory.
  CheckpointFolder folder_;
  DataTokenizer tokenizer_;  // On rank 0, which writes the manifest.
  State state_;
  State evaluated_;                     // Part of state_. Its tensors have memory only during a save.
  std::optional<Manifest::Base> base_;  // Under LoRA.
  bool has_optimizer_state_ = false;
  int64_t saved_step_ = -1;
  std::optional<int64_t> resumed_step_;  // From the run's own checkpoint, until the first save.
  std::vector<Difference> training_changes_;
  std::optional<CheckpointWriter> writer_;
};

/// Exports to hf/ in the dump folder, and returns what export_hf does. An earlier export moves to previous/<n>/.
std::string export_to_run_folder(CheckpointReader& checkpoint, const fs::path& run, const ExportOptions& options);

}  // namespace rhea
