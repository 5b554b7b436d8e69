#include "rhea/framework/data/token_stream.h"

#include <glob.h>

#include <algorithm>
#include <cstring>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

namespace fs = std::filesystem;

/// Escapes the leading folders that exist as they are written, since their names may hold a glob's characters.
std::string as_glob(const fs::path& path) {
  std::error_code ignored;
  fs::path folder = path;
  while (folder.has_relative_path() && !fs::is_directory(folder, ignored)) folder = folder.parent_path();
  std::string pattern;
  for (const char letter : folder.string())
    pattern += str(std::strchr("*?[]{}\\", letter) != nullptr ? "\\" : "", letter);
  return pattern + path.string().substr(folder.string().size());
}

std::vector<fs::path> candidates_for(const std::string& path) {
  std::error_code problem;
  std::vector<fs::path> found;
  if (fs::is_directory(path, problem)) {
    for (const auto& entry : fs::directory_iterator(path, problem)) {
      if (!entry.path().filename().string().starts_with('.')) found.push_back(entry.path());
    }
    if (problem) throw InputError("cannot list the folder ", quote(path), ": ", problem.message());
  } else if (fs::exists(path, problem)) {
    found.emplace_back(path);
  } else {
    glob_t matches{};
    if (glob(as_glob(path).c_str(), GLOB_BRACE, nullptr, &matches) == 0)
      found.assign(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
    globfree(&matches);
  }
  std::ranges::sort(found);
  return found;
}

}  // namespace

std::vector<fs::path> expand_paths(const Strings& paths) {
  std::vector<fs::path> files;
  for (const std::string& path : paths) {
    const size_t before = files.size();
    Strings folders;
    for (const fs::path& candidate : candidates_for(path)) {
      if (fs::is_directory(candidate)) {
        folders.push_back(candidate.filename());
      } else {
        files.push_back(candidate);
      }
    }
    if (files.size() > before) continue;
    throw InputError("no data file matches ", quote(path),
                     folders.empty() ? "" : ". Name one of its folders: ", join(folders));
  }
  return files;
}

TokenStream::TokenStream(const std::vector<fs::path>& paths, TokenFormat format, int64_t vocab_size)
    : vocab_size_(vocab_size) {
  constexpr int64_t kCheckedAtOnce = int64_t{1} << 22;  // Over all files, so that opening a huge corpus stays quick.
  std::vector<int64_t> sample;
  for (const fs::path& path : paths) {
    File file{path, MappedFile(path), {}, size_};
    try {
      file.layout = locate_tokens(file.mapping.bytes(), path.extension().string(), format);
    } catch (const InputError& error) {
      throw InputError(path.string(), ": ", error.what());
    }
    if (!files_.empty() && file.layout.count > 0 && file.layout.is_text != files_[0].layout.is_text) {
      throw InputError(path.string(), " and ", files_[0].path.string(),
                       " cannot be mixed: one is text, and the other holds token ids. ",
                       "Select one kind with a glob, such as *.bin.");
    }
    sample.resize(std::min(file.layout.count, kCheckedAtOnce / std::ssize(paths)));
    read(file, 0, sample);
    size_ += file.layout.count;
    if (file.layout.count > 0) files_.push_back(std::move(file));
  }
}

void TokenStream::read(int64_t first, std::span<int64_t> tokens) const {
  if (first < 0 || first + std::ssize(tokens) > size_)
    throw Error("token ", first, " and those after it are not in the data");
  while (!tokens.empty()) {
    const File& file = *std::prev(std::ranges::upper_bound(files_, first, {}, &File::first));
    const int64_t count = std::min<int64_t>(std::ssize(tokens), file.first + file.layout.count - first);
    read(file, first - file.first, tokens.first(count));
    tokens = tokens.subspan(count);
    first += count;
  }
}

void TokenStream::read(const File& file, int64_t first, std::span<int64_t> tokens) const {
  const TokenLayout& layout = file.layout;
  const int unused_bits = 64 - 8 * layout.width;
  for (int64_t i = 0; i < std::ssize(tokens); ++i) {
    int64_t id = 0;
    std::memcpy(&id, file.mapping.bytes().data() + layout.offset + (first + i) * layout.width, layout.width);
    if (layout.is_signed) id = (id << unused_bits) >> unused_bits;
    if (id < 0 || id >= vocab_size_) {
      throw InputError(file.path.string(), ": token ", with_commas(first + i), " has the id ", id,
                       ", but model.vocab_size is ", vocab_size_,
                       ". Raise that, or check the tokenizer and training.dataset_format.");
    }
    tokens[i] = id;
  }
}

}  // namespace rhea
