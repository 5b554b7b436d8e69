#include "rhea/framework/data/data_file.h"

#include <unistd.h>

#include <atomic>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

/// A quarter of the limit on descriptors, or of the usual one if that is less.
int most_kept_open() {
  static const int most = static_cast<int>(std::min<int64_t>(sysconf(_SC_OPEN_MAX), 1024) / 4);
  return most;
}

std::atomic<int> kept_open = 0;

struct KeptFile {
  explicit KeptFile(File opened) : file(std::move(opened)) { ++kept_open; }
  ~KeptFile() { --kept_open; }
  KeptFile(const KeptFile&) = delete;
  KeptFile& operator=(const KeptFile&) = delete;

  File file;
};

}  // namespace

DataFile::DataFile(File opened, int64_t size) : path_(opened.path()), size_(size) {
  if (kept_open >= most_kept_open()) return;
  const auto kept = std::make_shared<KeptFile>(std::move(opened));
  kept_open_ = {kept, &kept->file};
}

std::string DataFile::read(int64_t offset, int64_t count) const {
  if (kept_open_) return kept_open_->read(offset, count);
  const File file = File::open(path_);
  if (file.size() != size_)
    throw InputError(path_, file.size() < size_ ? " is cut short" : " has changed", ": it had ", with_commas(size_),
                     " bytes, and now has ", with_commas(file.size()));
  return file.read(offset, count);
}

}  // namespace rhea
