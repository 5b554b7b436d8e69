#include "rhea/framework/data/corpus.h"

#include <algorithm>

#include "rhea/framework/base/error.h"
#include "rhea/kernels/random/counter.h"

namespace rhea {

CorpusSource::CorpusSource(const DataOptions& options, size_t entry, int64_t length, int64_t vocab_size, uint64_t seed)
    : part_(options.parts[entry]),
      stream_(find_data_files(part_.paths, skipped_folders_), part_.format, vocab_size,
              TokenStream::kCheckedAtOnce / std::ssize(options.parts)),
      start_{.paths = part_.paths,
             .summary = str(with_commas(stream_.size()), " tokens in ", stream_.file_count(),
                            stream_.file_count() == 1 ? " file" : " files"),
             .fingerprint = stream_.fingerprint(),
             .length = length,
             .epoch_size = options.keep_tail ? ceil_div(stream_.size() - 1, length) : (stream_.size() - 1) / length,
             .seed = options.shuffle ? std::optional<int64_t>(seed) : std::nullopt,
             .salt = static_cast<int64_t>(entry)} {
  if (const std::vector<int64_t> ends = stream_.read_ends(); !ends.empty()) {
    const Packing& packing = packing_.emplace(ends, length);
    start_.epoch_size = packing.sequences();
    start_.summary += str(" (", with_commas(packing.documents()), " whole documents in ",
                          with_commas(packing.sequences()), " sequences)");
    if (packing.sequences() == 0)
      throw InputError("no document of ", entry_name(part_.paths), " fits in seq_len ", length,
                       ", and none may be cut");
  }
  if (start_.epoch_size > 0) return;
  throw InputError(entry_name(part_.paths), " holds ", stream_.size(), " tokens, but one sample of seq_len ", length,
                   " needs ", options.keep_tail ? 2 : length + 1);
}

DataSource::Origin CorpusSource::origin_of(int64_t sample) const {
  const int64_t epoch = (start_.next + sample) / start_.epoch_size;
  int64_t place = (start_.next + sample) % start_.epoch_size;
  if (start_.seed)
    place = shuffled(place, start_.epoch_size, random_bits(random_key(*start_.seed, "shuffle") + start_.salt, epoch));
  if (packing_) return {this, {packing_->documents_of(place).begin(), packing_->documents_of(place).end()}};
  const int64_t first = place * start_.length;
  return {this, {{first, std::min(start_.length, stream_.size() - 1 - first)}}};
}

void CorpusSource::read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const {
  for (const Origin origin = origin_of(sample); const auto& [first, count] : origin.ranges) {
    stream_.read(first, tokens.first(count));
    std::ranges::copy(tokens.subspan(1, count - 1), labels.begin());
    if (packing_) {
      labels[count - 1] = kEndOfDocument;
    } else {
      stream_.read(first + count, labels.subspan(count - 1, 1));
    }
    stream_.mask(first + 1, labels.first(packing_ ? count - 1 : count), kIgnoredLabel);
    tokens = tokens.subspan(count);
    labels = labels.subspan(count);
  }
  std::ranges::fill(tokens, 0);
  std::ranges::fill(labels, kIgnoredLabel);
}

Strings CorpusSource::restarts(int64_t first, int64_t end) const {
  return DataSource::restarts(start_.next + first, start_.next + end);
}

std::vector<DataBookmark> CorpusSource::bookmarks(int64_t sample) const {
  DataBookmark bookmark = start_;
  bookmark.next += sample;
  return {bookmark};
}

void CorpusSource::seek(int64_t sample, std::span<const DataBookmark> bookmarks) {
  start_.salt = bookmarks[0].salt;
  start_.next = bookmarks[0].next - sample;
}

std::vector<TokenizerRecord> records_of(const std::vector<const CorpusSource*>& corpora) {
  std::set<std::string_view> folders;
  for (const CorpusSource* corpus : corpora) {
    for (const TokenFile& file : corpus->stream().files()) {
      if (!file.is_text()) folders.insert(std::string_view(file.path()).substr(0, file.path().rfind('/')));
    }
  }
  std::vector<TokenizerRecord> records;
  for (const std::string_view folder : folders) {
    if (auto record = TokenizerRecord::read(folder)) records.push_back(std::move(*record));
  }
  return records;
}

}  // namespace rhea
