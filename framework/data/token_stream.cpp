#include "rhea/framework/data/token_stream.h"

#include <glob.h>

#include <algorithm>
#include <cstring>

#include "rhea/framework/base/error.h"
#include "rhea/framework/base/mapped_file.h"

namespace rhea {
namespace {

fs::path with_extension(fs::path path, const char* extension) { return path.replace_extension(extension); }

template <class Locate>
TokenLayout naming_file(const fs::path& path, const Locate& locate) {
  try {
    return locate();
  } catch (const InputError& error) {
    throw InputError(path.string(), ": ", error.what());
  }
}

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
  } else if (fs::exists(path + ".idx", problem)) {
    found.emplace_back(path + ".idx");
  } else {
    glob_t matches{};
    if (glob(as_glob(path).c_str(), GLOB_BRACE, nullptr, &matches) == 0)
      found.assign(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
    globfree(&matches);
  }
  std::erase_if(found, [](const fs::path& file) {
    const bool is_datatroves =
        file.stem().extension() == ".ds" && (file.extension() == ".index" || file.extension() == ".metadata");
    if (file.stem().extension() == ".ds" && file.extension() == ".loss") {
      throw InputError(file.string(), " is datatrove's loss mask, and not tokens. Rename it to ", file.stem().string(),
                       ".mask to use it, or select the tokens alone with *.ds.");
    }
    return file.extension() == ".mask" || is_datatroves;
  });
  for (fs::path& file : found) {
    if (file.extension() == ".idx") file.replace_extension(".bin");
  }
  std::ranges::sort(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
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

TokenStream::File::File(const fs::path& name, TokenFormat format, int64_t start) : data(name), layout{}, first(start) {
  const fs::path& path = name;
  const MappedFile mapping(path);  // Only for a look at its header.
  if (const fs::path index_path = with_extension(path, ".idx"); path.extension() == ".bin" && fs::exists(index_path)) {
    const MappedFile index(index_path);
    layout = naming_file(index_path, [&] { return locate_indexed_tokens(index.bytes(), std::ssize(mapping.bytes())); });
  } else {
    layout = naming_file(path, [&] { return locate_tokens(mapping.bytes(), path.extension().string(), format); });
  }
  const std::string mask_path = path.string() + ".mask";
  if (!fs::exists(mask_path)) return;
  if (const int64_t size = mask.emplace(mask_path).size(); size != layout.count) {
    throw InputError(mask_path, " has ", with_commas(size), " bytes, but a mask has one for each of the ",
                     with_commas(layout.count), " tokens");
  }
}

void TokenStream::File::mask_targets(int64_t start, std::span<int64_t> targets, int64_t ignored) const {
  const int64_t count = std::ssize(targets);
  if (mask) {
    const std::string kept = mask->read(start, count);
    for (int64_t i = 0; i < count; ++i) targets[i] = kept[i] == 0 ? ignored : targets[i];
  }
  if (layout.mask_offset == 0) return;
  // A token's bit says whether the token after it is predicted, so a file's first token never is.
  const int64_t first_byte = std::max<int64_t>(start - 1, 0) / 8;
  const std::string bits = data.read(layout.mask_offset + first_byte, (start + count - 1) / 8 - first_byte + 1);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t before = start + i - 1;
    if (before < 0 || ((bits[before / 8 - first_byte] >> before % 8) & 1) == 0) targets[i] = ignored;
  }
}

TokenStream::TokenStream(const std::vector<fs::path>& paths, TokenFormat format, int64_t vocab_size,
                         int64_t checked_at_once)
    : vocab_size_(vocab_size) {
  std::vector<int64_t> sample;
  for (const fs::path& path : paths) {
    File file(path, format, size_);
    if (!files_.empty() && file.layout.count > 0 && file.layout.is_text != files_[0].layout.is_text) {
      throw InputError(path.string(), " and ", files_[0].data.path(),
                       " cannot be mixed: one is text, and the other holds token ids. ",
                       "Select one kind with a glob, such as *.bin.");
    }
    sample.resize(std::min(file.layout.count, checked_at_once / std::ssize(paths)));
    read(file, 0, sample);
    size_ += file.layout.count;
    if (file.layout.count > 0) files_.push_back(std::move(file));
  }
}

template <class Action>
void TokenStream::split(int64_t first, std::span<int64_t> tokens, const Action& action) const {
  if (first < 0 || first + std::ssize(tokens) > size_)
    throw Error("token ", first, " and those after it are not in the data");
  while (!tokens.empty()) {
    const File& file = *std::prev(std::ranges::upper_bound(files_, first, {}, &File::first));
    const int64_t count = std::min<int64_t>(std::ssize(tokens), file.first + file.layout.count - first);
    action(file, first - file.first, tokens.first(count));
    tokens = tokens.subspan(count);
    first += count;
  }
}

void TokenStream::read(int64_t first, std::span<int64_t> tokens) const {
  split(first, tokens, [&](const File& file, int64_t start, std::span<int64_t> part) { read(file, start, part); });
}

void TokenStream::mask(int64_t first, std::span<int64_t> targets, int64_t ignored) const {
  split(first, targets,
        [&](const File& file, int64_t start, std::span<int64_t> part) { file.mask_targets(start, part, ignored); });
}

void TokenStream::read(const File& file, int64_t first, std::span<int64_t> tokens) const {
  const TokenLayout& layout = file.layout;
  const int unused_bits = 64 - 8 * layout.width;
  const std::string bytes = file.data.read(layout.offset + first * layout.width, std::ssize(tokens) * layout.width);
  for (int64_t i = 0; i < std::ssize(tokens); ++i) {
    int64_t id = 0;
    std::memcpy(&id, bytes.data() + i * layout.width, layout.width);
    if (layout.is_signed) id = (id << unused_bits) >> unused_bits;
    if (id < 0 || id >= vocab_size_) {
      throw InputError(file.data.path(), ": token ", with_commas(first + i), " has the id ", id,
                       ", but model.vocab_size is ", vocab_size_,
                       ". Raise that, or check the tokenizer and dataset_format.");
    }
    tokens[i] = id;
  }
}

}  // namespace rhea
