#include "rhea/framework/data/token_stream.h"

#include <algorithm>
#include <future>

#include "rhea/framework/base/bytes.h"
#include "rhea/framework/base/crc32c.h"

namespace rhea {

namespace {

/// Opening a file is mostly waiting for the file system, so threads help even where cores are few. If several files
/// are bad, the error is that of the first.
std::vector<TokenFile> open_all(const Strings& paths, TokenFormat format, int64_t vocab_size, int64_t checked) {
  constexpr int64_t kThreads = 32;
  constexpr int64_t kFewestFiles = 64;  // For one thread.
  const int64_t share = std::max(kFewestFiles, (std::ssize(paths) + kThreads - 1) / kThreads);
  const SideFiles sides(paths);
  const auto open_from = [&](int64_t first) {
    std::vector<TokenFile> files;
    for (int64_t i = first; i < std::min(first + share, std::ssize(paths)); ++i)
      files.emplace_back(paths[i], format, vocab_size, checked / std::ssize(paths), sides);
    return files;
  };
  std::vector<std::future<std::vector<TokenFile>>> parts;
  for (int64_t first = 0; first < std::ssize(paths); first += share)
    parts.push_back(std::async(first == 0 ? std::launch::deferred : std::launch::async, open_from, first));
  std::vector<TokenFile> files;
  for (auto& part : parts) std::ranges::move(part.get(), std::back_inserter(files));
  return files;
}

}  // namespace

TokenStream::TokenStream(const Strings& paths, TokenFormat format, int64_t vocab_size, int64_t checked_at_once) {
  files_.reserve(paths.size());
  for (TokenFile& file : open_all(paths, format, vocab_size, checked_at_once)) {
    if (file.size() == 0) continue;
    if (!files_.empty() && file.is_text() != files_[0].is_text()) {
      throw InputError(file.path(), " and ", files_[0].path(),
                       " cannot be mixed: one is text, and the other holds token ids. ",
                       "Select one kind with a glob, such as *.bin.");
    }
    if (!files_.empty() && file.has_ends() != files_[0].has_ends()) {
      throw InputError("only one of ", file.path(), " and ", files_[0].path(),
                       " has an .ends file, as chat data does. ", "Make them two entries of a mixture.");
    }
    starts_.push_back(size() + file.size());
    files_.push_back(std::move(file));
  }
}

template <class Action>
void TokenStream::split(int64_t first, int64_t count, const Action& action) const {
  if (first < 0 || first + count > size()) throw Error("token ", first, " and those after it are not in the data");
  size_t file = std::ranges::upper_bound(starts_, first) - starts_.begin() - 1;
  for (int64_t done = 0; done < count; ++file) {
    const int64_t part = std::min(count - done, starts_[file + 1] - first - done);
    action(files_[file], first + done - starts_[file], part, done);
    done += part;
  }
}

void TokenStream::read(int64_t first, std::span<int64_t> tokens) const {
  split(first, std::ssize(tokens), [&](const TokenFile& file, int64_t start, int64_t count, int64_t before) {
    file.read(start, tokens.subspan(before, count));
  });
}

void TokenStream::mask(int64_t first, std::span<int64_t> targets, int64_t ignored) const {
  split(first, std::ssize(targets), [&](const TokenFile& file, int64_t start, int64_t count, int64_t before) {
    file.mask(start, targets.subspan(before, count), ignored);
  });
}

std::vector<int64_t> TokenStream::read_ends() const {
  std::vector<int64_t> ends;
  for (size_t i = 0; i < files_.size() && files_[i].has_ends(); ++i) {
    for (const int64_t end : files_[i].read_ends()) ends.push_back(starts_[i] + end);
  }
  return ends;
}

std::pair<const TokenFile*, int64_t> TokenStream::place_of(int64_t token) const {
  std::pair<const TokenFile*, int64_t> place;
  split(token, 1,
        [&](const TokenFile& file, int64_t start, int64_t /*count*/, int64_t /*before*/) { place = {&file, start}; });
  return place;
}

uint32_t TokenStream::fingerprint() const {
  constexpr int64_t kStretches = 16;
  constexpr int64_t kStretchTokens = 4096;
  std::string parts;
  for (const TokenFile& file : files_) parts.append(to_bytes(file.size())).append(to_bytes(file.checksum_of_start()));
  for (int64_t i = 1; i <= kStretches; ++i) {
    const int64_t end = size() * i / kStretches;
    const int64_t first = std::max(size() * (i - 1) / kStretches, end - kStretchTokens);
    split(first, end - first, [&](const TokenFile& file, int64_t start, int64_t count, int64_t /*before*/) {
      parts += to_bytes(file.checksum(start, count));
    });
  }
  return crc32c(parts);
}

}  // namespace rhea
