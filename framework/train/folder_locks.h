#pragma once

#include "rhea/framework/base/file.h"
#include "rhea/framework/train/options.h"

namespace rhea {

/// Keeps other jobs out of a run's dump and checkpoint folders while it lives.
class FolderLocks {
 public:
  /// Throws InputError, with the option to change, if another job has one of them.
  explicit FolderLocks(const Options& options);

 private:
  std::vector<File> locks_;
};

}  // namespace rhea
