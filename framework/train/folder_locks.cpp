#include "rhea/framework/train/folder_locks.h"

namespace rhea {

FolderLocks::FolderLocks(const Options& options) {
  const fs::path run = options.job.dump_folder;
  try {
    locks_.push_back(File::lock(run));
    std::error_code missing;
    if (options.checkpoint.enable && !fs::equivalent(run, options.checkpoint_folder(), missing))
      locks_.push_back(File::lock(options.checkpoint_folder()));
  } catch (const InputError& error) {
    throw InputError(error.what(), ". Use another ", locks_.empty() ? "job.dump_folder." : "checkpoint.folder.");
  }
}

}  // namespace rhea
