#include "rhea/framework/train/data_progress.h"

#include <charconv>

#include "rhea/framework/data/corpus.h"
#include "rhea/framework/data/turns.h"
#include "rhea/framework/job/options.h"

namespace rhea {
namespace {

/// From "60% from 1,200 tokens in 1 file, 40% from 800 tokens in 2 files", each entry's own summary.
Strings summaries_in(std::string_view data) {
  constexpr std::string_view kShare = "% from ";
  Strings summaries;
  while (!data.empty()) {
    const std::string_view part = data.substr(0, data.find(", "));
    const size_t share = part.find(kShare);
    summaries.emplace_back(part.substr(share == std::string_view::npos ? 0 : share + kShare.size()));
    data.remove_prefix(std::min(part.size() + 2, data.size()));
  }
  return summaries;
}

/// Format 1 counts only the samples of all entries together. Its config and the order in which the entries took turns
/// give the rest. None if the data was not what that config names.
std::optional<std::vector<DataBookmark>> bookmarks_of_format_1(const CheckpointReader& checkpoint) {
  const auto training = Schema::read_known<TrainingOptions>(checkpoint.config().at("training"));
  const auto debug = Schema::read_known<DebugOptions>(checkpoint.config().at("debug"));
  const std::vector<DataOptions::Part>& parts = training.data.parts;
  const Strings summaries = summaries_in(checkpoint.manifest().data);
  if (parts.empty() || parts.size() != summaries.size()) return std::nullopt;

  std::vector<double> weights(parts.size());
  std::ranges::transform(parts, weights.begin(), &DataOptions::Part::weight);
  const Shape counts = Turns::chain(weights).counts(checkpoint.manifest().progress.samples);
  std::vector<DataBookmark> bookmarks;
  for (size_t i = 0; i < parts.size(); ++i) {
    std::string digits = summaries[i];
    std::erase(digits, ',');
    int64_t tokens = 0;
    std::from_chars(digits.data(), digits.data() + digits.size(), tokens);
    if (tokens <= training.seq_len) return std::nullopt;
    bookmarks.push_back({.paths = parts[i].paths,
                         .summary = summaries[i],
                         .length = training.seq_len,
                         .epoch_size = (tokens - 1) / training.seq_len,
                         .seed = training.data.shuffle ? std::optional(debug.seed) : std::nullopt,
                         .salt = static_cast<int64_t>(i),
                         .next = counts[i]});
  }
  return bookmarks;
}

}  // namespace

void DataProgress::record(Manifest& manifest) const {
  manifest.data = data_.summary();
  manifest.bookmarks = data_.bookmarks(manifest.progress.samples);
  std::ranges::copy(unused_, std::back_inserter(*manifest.bookmarks));
}

DataTokenizer DataProgress::tokenizer(const DocumentOptions& documents) const {
  DataTokenizer tokenizer;
  for (const TokenizerRecord& record : records_of(data_.corpora())) tokenizer.add(record);
  if (tokenizer.end_ids.empty() && documents.separator) tokenizer.end_ids = {*documents.separator};
  return tokenizer;
}

void DataProgress::resume(const CheckpointReader& checkpoint, Logger& logger) {
  const Manifest& manifest = checkpoint.manifest();
  const auto saved = manifest.bookmarks ? manifest.bookmarks : bookmarks_of_format_1(checkpoint);
  const std::vector<DataBookmark> present = data_.bookmarks(0);
  if ((!saved || present.empty()) && manifest.data != data_.summary())
    logger.warn("the data was ", manifest.data, ", so samples may now repeat or be passed over");
  if (!saved) return;
  CarriedOver carried = carry_over(*saved, present, logger);
  data_.seek(manifest.progress.samples, carried.bookmarks);
  unused_ = std::move(carried.unused);
}

}  // namespace rhea
