// From the paths in a config to the files that they name.
#pragma once

#include <filesystem>

#include "rhea/framework/base/text.h"

namespace rhea {

/// Each path is a file, a folder's visible files, or a glob, in which `**` stands for any depth of folders. Each one's
/// files are sorted. A Megatron index or prefix stands for its .bin file, and masks and datatrove's side files are left
/// out. So are folders, which are added to `skipped_folders`. Throws InputError for a path that names no file.
Strings find_data_files(const Strings& paths, Strings& skipped_folders);

/// The files alone.
inline std::vector<std::filesystem::path> expand_paths(const Strings& paths) {
  Strings skipped_folders;
  const Strings files = find_data_files(paths, skipped_folders);
  return {files.begin(), files.end()};
}

}  // namespace rhea
