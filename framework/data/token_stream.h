#pragma once

#include <span>

#include "rhea/framework/base/text.h"
#include "rhea/framework/data/mapped_file.h"
#include "rhea/framework/data/token_format.h"

namespace rhea {

/// The files that these paths name: a file, a folder's visible files, or a glob's matches. Each entry's are sorted.
std::vector<std::filesystem::path> expand_paths(const Strings& paths);

/// Memory-mapped files, read as one stream of tokens.
class TokenStream {
 public:
  /// Checks the start of each file at once, and every other id when it is read.
  TokenStream(const std::vector<std::filesystem::path>& paths, TokenFormat format, int64_t vocab_size);

  int64_t size() const { return size_; }
  size_t file_count() const { return files_.size(); }

  /// Throws InputError, naming the file, for an id outside the vocabulary.
  void read(int64_t first, std::span<int64_t> tokens) const;

 private:
  struct File {
    std::filesystem::path path;
    MappedFile mapping;
    TokenLayout layout;
    int64_t first;  // In the stream.
  };

  void read(const File& file, int64_t first, std::span<int64_t> tokens) const;

  std::vector<File> files_;
  int64_t vocab_size_, size_ = 0;
};

}  // namespace rhea
