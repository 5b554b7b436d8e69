#pragma once

#include <optional>
#include <span>

#include "rhea/framework/base/text.h"
#include "rhea/framework/data/data_file.h"
#include "rhea/framework/data/token_format.h"

namespace rhea {

/// The files that these paths name: a file, a folder's visible files, or a glob's matches. Each entry's are sorted.
/// A Megatron index or prefix stands for its .bin file, and masks and datatrove's side files are left out.
std::vector<std::filesystem::path> expand_paths(const Strings& paths);

/// Files, read as one stream of tokens.
class TokenStream {
 public:
  /// Few enough that a huge corpus opens quickly.
  static constexpr int64_t kCheckedAtOnce = int64_t{1} << 22;

  /// Checks the start of each file at once, `checked_at_once` ids in all, and every other id when it is read.
  TokenStream(const std::vector<std::filesystem::path>& paths, TokenFormat format, int64_t vocab_size,
              int64_t checked_at_once = kCheckedAtOnce);

  int64_t size() const { return size_; }
  size_t file_count() const { return files_.size(); }

  /// Throws InputError, naming the file, for an id outside the vocabulary.
  void read(int64_t first, std::span<int64_t> tokens) const;

  /// `targets` are the tokens from `first` on. Replaces with `ignored` those that a mask keeps out of the loss.
  void mask(int64_t first, std::span<int64_t> targets, int64_t ignored) const;

 private:
  struct File {
    DataFile data;
    TokenLayout layout;
    int64_t first;  // In the stream.
    std::optional<DataFile> mask;

    File(const std::filesystem::path& name, TokenFormat format, int64_t start);
    void mask_targets(int64_t start, std::span<int64_t> targets, int64_t ignored) const;
  };

  /// Calls action(file, first token in the file, part) for each file's part of `tokens`.
  template <class Action>
  void split(int64_t first, std::span<int64_t> tokens, const Action& action) const;

  void read(const File& file, int64_t first, std::span<int64_t> tokens) const;

  std::vector<File> files_;
  int64_t vocab_size_, size_ = 0;
};

}  // namespace rhea
