#pragma once

#include <memory>

#include "rhea/framework/base/file.h"

namespace rhea {

/// A file of a corpus, read a part at a time. It is not mapped: a mapped file that is cut short ends the process with
/// SIGBUS, and Linux allows only some 65,000 mappings. A process keeps its first few files open, and opens any others
/// for each read, so that a corpus of any size stays within the limit on descriptors.
class DataFile {
 public:
  /// `size` is that of the file as it was opened.
  DataFile(File opened, int64_t size);

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }

  /// Throws InputError, naming the file, if it has gone or been cut short since.
  std::string read(int64_t offset, int64_t count) const;

 private:
  std::string path_;
  int64_t size_;
  std::shared_ptr<File> kept_open_;
};

}  // namespace rhea
