#pragma once

#include <vector>

#include "rhea/framework/base/file.h"

namespace rhea {

/// The folder that holds a run's checkpoints. A folder step-N in it is always complete: it gets that name last when it
/// is written, and loses it first when it is removed.
class CheckpointFolder {
 public:
  /// The multiples of `keep_every` are milestones, which are kept for good.
  explicit CheckpointFolder(fs::path path, int64_t keep_every = 0) : path_(std::move(path)), keep_every_(keep_every) {}

  const fs::path& path() const { return path_; }
  fs::path of_step(int64_t step) const;
  fs::path unfinished(int64_t step) const;

  /// In rising order.
  std::vector<int64_t> steps() const;

  /// The steps that a run with this checkpoint.load_step may go on from, in rising order. The last is its current one:
  /// the newest, unless `load_step` names one that the run has not been wound back to yet. Throws InputError if that
  /// one is missing.
  std::vector<int64_t> steps_up_to_current(int64_t load_step) const;

  /// Throws InputError, with the steps that there are, unless it has this one.
  void require_step(int64_t step) const;

  /// Removes what a killed job or a failed save has left.
  void remove_unfinished() const;

  /// For a run that was wound back: moves the checkpoints after `step` to superseded/<n>/, so that they are neither
  /// resumed nor lost. Returns that folder.
  fs::path supersede_after(int64_t step) const;

  /// A file whose presence says that the run has been wound back to this step, and has saved since.
  fs::path wound_back_to(int64_t step) const;

  /// Names a written checkpoint. Any of that step or later are superseded.
  void publish(int64_t step) const;

  /// Puts the empty file `keep` into a step's folder. keep_latest() neither counts nor removes such a step.
  void keep_for_good(int64_t step) const;
  bool is_kept_for_good(int64_t step) const;

  /// 0 keeps all.
  void keep_latest(int64_t count) const;

 private:
  fs::path path_;
  int64_t keep_every_;
};

}  // namespace rhea
