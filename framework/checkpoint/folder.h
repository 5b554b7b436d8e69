#pragma once

#include <optional>
#include <vector>

#include "rhea/framework/base/file.h"

namespace rhea {

/// The folder that holds a run's checkpoints. A folder step-N in it is always complete: it gets that name last when it
/// is written, and loses it first when it is removed.
class CheckpointFolder {
 public:
  /// keep_latest() neither counts nor removes the multiples of `keep_every`.
  explicit CheckpointFolder(fs::path path, int64_t keep_every = 0) : path_(std::move(path)), keep_every_(keep_every) {}

  const fs::path& path() const { return path_; }
  fs::path of_step(int64_t step) const;
  fs::path unfinished(int64_t step) const;

  /// In rising order.
  std::vector<int64_t> steps() const;

  /// The newest if `step` is negative, and then nothing if there is none. Throws InputError for a step that is missing.
  std::optional<fs::path> find(int64_t step) const;

  /// Removes what a killed job or a failed save has left.
  void remove_unfinished() const;

  /// For a run that was wound back: moves the checkpoints after `step` to superseded/<n>/, so that they are neither
  /// resumed nor lost.
  void supersede_after(int64_t step) const;

  /// A file whose presence says that the run has been wound back to this step, and has saved since.
  fs::path wound_back_to(int64_t step) const;

  /// Names a written checkpoint. Any of that step or later are superseded.
  void publish(int64_t step) const;

  /// 0 keeps all.
  void keep_latest(int64_t count) const;

 private:
  fs::path path_;
  int64_t keep_every_;
};

}  // namespace rhea
