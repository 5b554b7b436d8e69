#pragma once

#include "rhea/framework/data/source.h"
#include "rhea/framework/data/token_stream.h"
#include "rhea/framework/data/tokenizer_record.h"

namespace rhea {

/// One entry of dataset_path. It cuts the stream of its files into windows that overlap by one token, and visits each
/// once in every epoch. If the files say where their documents end, it packs those whole instead.
class CorpusSource final : public DataSource {
 public:
  /// `entry` counts the parts of `options`. Throws InputError.
  CorpusSource(const DataOptions& options, size_t entry, int64_t length, int64_t vocab_size, uint64_t seed);

  void read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const override;
  std::string summary() const override { return start_.summary; }
  std::optional<int64_t> epoch_size() const override { return start_.epoch_size; }
  Strings restarts(int64_t first, int64_t end) const override;
  std::vector<DataBookmark> bookmarks(int64_t sample) const override;
  void seek(int64_t sample, std::span<const DataBookmark> bookmarks) override;
  std::vector<const CorpusSource*> corpora() const override { return {this}; }
  Origin origin_of(int64_t sample) const override;

  const std::optional<Packing>& packing() const { return packing_; }
  const DataOptions::Part& part() const { return part_; }
  const TokenStream& stream() const { return stream_; }

  /// Folders that lie among its files, and are not read.
  const Strings& skipped_folders() const { return skipped_folders_; }

 private:
  DataOptions::Part part_;
  Strings skipped_folders_;
  TokenStream stream_;
  std::optional<Packing> packing_;
  DataBookmark start_;  // Where sample 0 lies. After a resume that can be anywhere, even before the first window.
};

/// One for each folder of their token files that has one.
std::vector<TokenizerRecord> records_of(const std::vector<const CorpusSource*>& corpora);

}  // namespace rhea
