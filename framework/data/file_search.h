// From the paths in a config to the files that they name.
#pragma once

#include <map>
#include <set>

#include <filesystem>

#include "rhea/framework/base/text.h"

namespace rhea {

/// Each path is a file, a folder's visible files, or a glob, in which `**` stands for any depth of folders. Each one's
/// files are sorted. A Megatron index or prefix stands for its .bin file, and masks and other side files are left
/// out. So are folders, which are added to `skipped_folders`. Throws InputError for a path that names no file.
Strings find_data_files(const Strings& paths, Strings& skipped_folders);

/// The files alone.
inline std::vector<std::filesystem::path> expand_paths(const Strings& paths) {
  Strings skipped_folders;
  const Strings files = find_data_files(paths, skipped_folders);
  return {files.begin(), files.end()};
}

/// Knows which of a corpus's files have an index or a mask. A folder with many of them is listed once, since asking a
/// file system for names that do not exist is slower than opening those that do.
class SideFiles {
 public:
  explicit SideFiles(const Strings& files = {});

  /// For a path that ends in .idx, .index, .mask, .loss or .ends.
  bool has(const std::string& path) const;

 private:
  std::map<std::string, std::set<std::string>, std::less<>> listed_;
};

}  // namespace rhea
