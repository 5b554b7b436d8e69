#pragma once

#include <memory>
#include <thread>

#include "rhea/framework/base/file.h"

namespace rhea {

/// Keeps other processes, on any host, out of a folder while it lives.
///
/// It does not use flock(), which Lustre grants to every host unless it is mounted for that, and which a forked child
/// inherits. Each claimant makes a file `.lock-<its process>` in the folder, and withdraws if it finds another one
/// whose process is alive. On the same host, the kernel says whether it is. From another host that shows in the file,
/// which its holder keeps rewriting, so taking over from a job that was killed there takes `lease_seconds`.
class FolderLock {
 public:
  /// Creates the folder if need be. Throws InputError if another process has it.
  explicit FolderLock(fs::path folder, double lease_seconds = 15);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

  /// A holder that was suspended for longer than the lease may have lost the folder. This throws InputError if another
  /// process has it now.
  void confirm() const;

 private:
  void claim() const;
  bool is_alive(const fs::path& other) const;

  fs::path folder_, file_;
  double lease_seconds_;
  int process_;
  std::unique_ptr<std::jthread> renewer_;
};

}  // namespace rhea
