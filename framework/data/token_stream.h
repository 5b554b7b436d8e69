#pragma once

#include <vector>

#include "rhea/framework/data/file_search.h"
#include "rhea/framework/data/token_file.h"

namespace rhea {

/// Files, read as one stream of tokens.
class TokenStream {
 public:
  /// Few enough that a huge corpus opens quickly.
  static constexpr int64_t kCheckedAtOnce = int64_t{1} << 22;

  /// Checks the start of each file at once, `checked_at_once` ids in all, and every other id when it is read.
  TokenStream(const Strings& paths, TokenFormat format, int64_t vocab_size, int64_t checked_at_once);
  TokenStream(const std::vector<fs::path>& paths, TokenFormat format, int64_t vocab_size)
      : TokenStream(Strings(paths.begin(), paths.end()), format, vocab_size, kCheckedAtOnce) {}

  int64_t size() const { return starts_.back(); }
  size_t file_count() const { return files_.size(); }
  const std::vector<TokenFile>& files() const { return files_; }

  /// Throws InputError, naming the file, for an id outside the vocabulary.
  void read(int64_t first, std::span<int64_t> tokens) const;

  /// `targets` are the tokens from `first` on. Replaces with `ignored` those that a mask keeps out of the loss.
  void mask(int64_t first, std::span<int64_t> targets, int64_t ignored) const;

  /// Where each document ends, if the files say so. Otherwise it is empty.
  std::vector<int64_t> read_ends() const;

  /// The file that holds a token, and the token's number in it.
  std::pair<const TokenFile*, int64_t> place_of(int64_t token) const;

  /// A checksum of each file's size and start, and of a few stretches from end to end, all with their masks. Names play
  /// no part, so a corpus may move. Checkpoints store it, so it must stay the same in later releases.
  uint32_t fingerprint() const;

 private:
  /// Calls action(file, first token in the file, count, tokens before) for each file's part of a stretch.
  template <class Action>
  void split(int64_t first, int64_t count, const Action& action) const;

  std::vector<TokenFile> files_;
  std::vector<int64_t> starts_{0};  // Of each file in the stream, and then its end.
};

}  // namespace rhea
