// Paths are plain strings here, since a million std::filesystem::paths take seconds to make and to sort.
#include "rhea/framework/data/file_search.h"

#include <glob.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "rhea/framework/base/error.h"
#include "rhea/framework/base/file.h"

namespace rhea {
namespace {

std::string escaped(const std::string& name) {
  std::string pattern;
  for (const char letter : name) pattern.append(std::strchr("*?[]{}\\", letter) != nullptr ? 1 : 0, '\\') += letter;
  return pattern;
}

/// Escapes the leading folders that exist as they are written, since their names may hold a glob's characters.
std::string as_glob(const fs::path& path) {
  std::error_code ignored;
  fs::path folder = path;
  while (folder.has_relative_path() && !fs::is_directory(folder, ignored)) folder = folder.parent_path();
  return escaped(folder) + path.string().substr(folder.string().size());
}

/// Folders get a closing slash. A folder that may not be listed is an error, since its files would be missed.
Strings glob_matches(const std::string& pattern) {
  thread_local std::string problem;
  const auto on_error = [](const char* folder, int error) {
    if (error == ENOENT || error == ENOTDIR) return 0;
    problem = str("cannot list the folder ", quote(folder), ": ", std::strerror(error));
    return 1;
  };
  glob_t matches{};
  const int result = glob(pattern.c_str(), GLOB_BRACE | GLOB_MARK | GLOB_NOSORT, on_error, &matches);
  Strings found;
  if (result == 0) found.assign(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
  globfree(&matches);
  if (result == GLOB_ABORTED) throw InputError(problem);
  return found;
}

/// glob() with `**`. Links to folders are followed, but no folder is entered twice.
Strings deep_matches(const std::string& pattern) {
  const size_t stars = ("/" + pattern + "/").find("/**/");
  if (stars == std::string::npos) return glob_matches(pattern);
  const std::string rest = stars + 3 < pattern.size() ? pattern.substr(stars + 3) : "*";
  Strings folders = stars == 0 ? Strings{"./"} : glob_matches(pattern.substr(0, stars));
  Strings found;
  std::set<fs::path> entered;
  for (size_t i = 0; i < folders.size(); ++i) {
    if (!folders[i].ends_with('/') || !entered.insert(fs::canonical(folders[i])).second) continue;
    const std::string folder = escaped(folders[i]);
    std::ranges::move(deep_matches(folder + rest), std::back_inserter(found));
    Strings inner = glob_matches(folder + "*/");
    std::ranges::sort(inner);
    std::ranges::move(inner, std::back_inserter(folders));
  }
  std::erase_if(found, [](const std::string& match) { return match.ends_with('/'); });
  return found;
}

/// The same as the glob `*`, which would also stat each file.
Strings visible_in(const fs::path& folder) {
  Strings found;
  std::error_code problem;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, problem)) {
    std::error_code ignored;
    if (!entry.path().filename().native().starts_with('.'))
      found.push_back(entry.path().native() + (entry.is_directory(ignored) ? "/" : ""));
  }
  if (problem) throw InputError("cannot list the folder ", quote(folder.native()), ": ", problem.message());
  return found;
}

std::string_view folder_of(std::string_view path) { return path.substr(0, path.rfind('/') + 1); }

Strings candidates_for(const std::string& path) {
  std::error_code ignored;  // Opening the file will report what is wrong with it.
  if (fs::is_directory(path, ignored)) return visible_in(path);
  if (fs::exists(path, ignored)) return {path};
  if (fs::exists(path + ".idx", ignored)) return {path + ".idx"};
  return deep_matches(as_glob(path));
}

bool is_side_file(const std::string& file) {
  return std::ranges::any_of(std::array{".mask", ".ends", ".ds.loss", ".ds.index", ".ds.metadata"},
                             [&](const char* suffix) { return file.ends_with(suffix); });
}

/// Folder by folder, as std::filesystem::path compares: a/z comes before a-b/c.
bool comes_first(const std::string& a, const std::string& b) {
  const auto [in_a, in_b] = std::ranges::mismatch(a, b);
  if (in_a == a.end() || in_b == b.end()) return in_b != b.end();
  const auto rank = [](unsigned char letter) { return letter == '/' ? 0 : letter; };
  return rank(*in_a) < rank(*in_b);
}

}  // namespace

SideFiles::SideFiles(const Strings& files) {
  constexpr int kWorthListing = 32;
  std::map<std::string_view, int> counts;
  for (const std::string& file : files) ++counts[folder_of(file)];
  for (const auto& [folder, count] : counts) {
    if (count < kWorthListing) continue;
    std::set<std::string>& names = listed_[std::string(folder)];
    for (std::string& name : glob_matches(escaped(std::string(folder)) + "{,.}*.{idx,mask,ends,index,loss}"))
      names.insert(std::move(name));
  }
}

bool SideFiles::has(const std::string& path) const {
  const auto folder = listed_.find(folder_of(path));
  return folder != listed_.end() ? folder->second.contains(path) : access(path.c_str(), F_OK) == 0;
}

Strings find_data_files(const Strings& paths, Strings& skipped_folders) {
  Strings files;
  Strings all_folders;
  for (const std::string& path : paths) {
    Strings found = candidates_for(path);
    std::erase_if(found, is_side_file);
    for (std::string& file : found) {
      if (file.ends_with(".idx")) file.replace(file.size() - 3, 3, "bin");
    }
    std::ranges::sort(found, comes_first);
    found.erase(std::ranges::unique(found).begin(), found.end());

    const size_t before = files.size();
    Strings names;
    for (std::string& match : found) {
      if (match.ends_with('/')) names.push_back(fs::path(match).parent_path().filename());
      (match.ends_with('/') ? all_folders : files).push_back(std::move(match));
    }
    if (files.size() > before) continue;
    throw InputError("no data file matches ", quote(path),
                     names.empty()
                         ? ""
                         : str(". Name one of its folders: ", join(names), ". To read them all, end the path in /**."));
  }
  // A folder that another path reads is not skipped.
  std::erase_if(all_folders, [&](const std::string& folder) {
    return std::ranges::any_of(paths, [&](const std::string& path) { return (path + '/').starts_with(folder); });
  });
  skipped_folders = std::move(all_folders);
  return files;
}

}  // namespace rhea
