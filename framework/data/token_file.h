#pragma once

#include <memory>
#include <optional>
#include <span>

#include "rhea/framework/data/data_file.h"
#include "rhea/framework/data/file_search.h"
#include "rhea/framework/data/token_format.h"

namespace rhea {

/// One file of tokens, with its index and mask if it has them. All failures are InputErrors that name a file.
class TokenFile {
 public:
  /// Checks the header and the first `checked` ids.
  TokenFile(const std::string& path, TokenFormat format, int64_t vocab_size, int64_t checked,
            const SideFiles& sides = SideFiles());

  const std::string& path() const { return data_->path(); }
  int64_t size() const { return layout_.count; }
  bool is_text() const { return layout_.is_text; }
  bool has_mask() const { return mask_ || layout_.mask_offset != 0; }

  /// Whether NAME.ends says where its documents end, which must then not be cut.
  bool has_ends() const { return has_ends_; }

  /// Reads that file: for each document, the number of the token after it.
  std::vector<int64_t> read_ends() const;

  /// Refuses an id outside the vocabulary.
  void read(int64_t first, std::span<int64_t> tokens) const;

  /// `targets` are the tokens from `first` on. Replaces with `ignored` those that a mask keeps out of the loss.
  void mask(int64_t first, std::span<int64_t> targets, int64_t ignored) const;

  /// A checksum of these tokens and of their mask.
  uint32_t checksum(int64_t first, int64_t count) const;

  /// That of the first few tokens, which took no further read.
  uint32_t checksum_of_start() const { return checksum_of_start_; }

 private:
  std::string bytes_of(int64_t first, int64_t count) const;
  void decode(std::string_view bytes, int64_t first, std::span<int64_t> tokens) const;
  uint32_t checksum_with_mask(std::string bytes, int64_t first) const;

  std::shared_ptr<const DataFile> data_;
  std::optional<DataFile> mask_;
  TokenLayout layout_{};
  int64_t vocab_size_;
  uint32_t checksum_of_start_ = 0;
  bool has_ends_ = false;
};

}  // namespace rhea
