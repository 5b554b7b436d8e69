#pragma once

#include <memory>
#include <span>

#include "rhea/framework/config/schema.h"
#include "rhea/framework/data/bookmark.h"
#include "rhea/framework/data/packing.h"
#include "rhea/framework/data/token_format.h"

namespace rhea {

class CorpusSource;

constexpr int64_t kIgnoredLabel = -100;

/// From a source that marks_documents(), the label of a document's last token. It is ignored too.
constexpr int64_t kEndOfDocument = -101;

/// An endless numbered series of sequences. A sample depends on its number alone, so any rank can read any of them,
/// and a step sees the same ones on every mesh.
class DataSource {
 public:
  virtual ~DataSource() = default;

  /// labels[i] is the token to predict after tokens[i], or kIgnoredLabel. Called on a background thread.
  virtual void read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const = 0;

  /// For the log. Ranks compare it, to be sure that they have the same data.
  virtual std::string summary() const { return "a custom source"; }

  /// How many samples there are before they repeat.
  virtual std::optional<int64_t> epoch_size() const { return std::nullopt; }

  /// For the log: what begins its second epoch in the samples [first, end).
  virtual Strings restarts(int64_t first, int64_t end) const {
    const std::optional<int64_t> size = epoch_size();
    return size && first <= *size && *size < end ? Strings{"the data"} : Strings{};
  }

  /// For a checkpoint: how far each corpus has been read before `sample`. A source without bookmarks goes on by the
  /// sample's number.
  virtual std::vector<DataBookmark> bookmarks(int64_t /*sample*/) const { return {}; }

  /// On a resume, before any read: makes `sample` go on from these, which are in the order of bookmarks().
  virtual void seek(int64_t /*sample*/, std::span<const DataBookmark> /*bookmarks*/) {}

  /// The files behind it, for the checks at the start of a run.
  virtual std::vector<const CorpusSource*> corpora() const { return {}; }

  /// Whether some labels are kEndOfDocument, after which attention starts afresh.
  virtual bool marks_documents() const;

  /// Where a sample's tokens lie, if they come from files.
  struct Origin {
    const CorpusSource* corpus = nullptr;
    std::vector<TokenRange> ranges;
  };
  virtual Origin origin_of(int64_t /*sample*/) const { return {}; }
};

struct DataOptions {
  enum class Kind : uint8_t { kFiles, kRandom };

  /// Files that are read as one stream.
  struct Part {
    Strings paths;
    TokenFormat format = TokenFormat::kAuto;
    double weight = 1;
  };

  Kind kind = Kind::kFiles;
  std::vector<Part> parts;
  bool shuffle = true;

  /// Not an option: the last sample also takes the tokens that do not fill one, with ignored labels after them.
  bool keep_tail = false;

  /// All but `shuffle`.
  void describe(Schema& s);
};

std::shared_ptr<DataSource> open_data(const DataOptions& options, int64_t length, int64_t vocab_size, uint64_t seed);

/// The place of `index` in a random order of [0, size) that `key` picks. It takes no memory, whatever the size.
int64_t shuffled(int64_t index, int64_t size, uint64_t key);

}  // namespace rhea
