#pragma once

#include "rhea/framework/checkpoint/format/safetensors_header.h"
#include "rhea/framework/data/bookmark.h"
#include "rhea/framework/data/tokenizer_record.h"

namespace rhea {

/// A checkpoint that is sound, but that this run or this release cannot use. Any other InputError from reading one
/// means that it is damaged.
class CheckpointMisfit : public InputError {
 public:
  using InputError::InputError;
};

/// How far a run has come.
struct Progress {
  int64_t step = 0;
  int64_t samples = 0;  ///< Trained on, so also the number of the next.
  int64_t tokens = 0;
};

/// What a checkpoint holds, and where. docs/checkpoints.md describes the format.
struct Manifest {
  static constexpr int kVersion = 2;
  static constexpr const char* kFileName = "manifest.json";

  /// An axis cut in ceil(L / parts) runs, of which rank r holds number r / stride % parts.
  struct Split {
    int64_t axis, parts, stride;
  };

  struct Entry {
    TensorType type;  ///< Of the whole tensor.
    std::vector<Split> splits;
    int64_t first_rank = 0;  ///< Holds the first piece. In a pipeline, the ranks before it hold none.
  };

  struct Shard {
    int64_t bytes = 0;
    int64_t header_crc = 0, table_crc = 0;  ///< The table has a checksum for each block of each tensor.
  };

  /// Where the frozen model under a run's LoRA adapters came from.
  struct Base {
    std::string path;  ///< A step's folder, or a Hugging Face folder. Without one, it is the model's first weights.
    bool in_hf = false;
    uint64_t seed = 0;
    bool on_gpu = false;
    std::optional<int64_t> fingerprint;

    bool is_drawn() const { return path.empty(); }
  };

  Progress progress;
  std::string config;         ///< The run's, resolved.
  std::string data;           ///< Its data source's summary.
  std::vector<Shard> shards;  ///< One file for each rank.
  std::map<std::string, Entry> tensors;
  std::optional<std::vector<DataBookmark>> bookmarks;  ///< Format 1 has none.
  std::optional<DataTokenizer> tokenizer;              ///< Releases before 0.3 wrote none.
  std::optional<Base> base;                            ///< If set, the model's only parameters here are its adapters.

  /// Throws InputError if the text is damaged, or from a newer release.
  static Manifest parse(std::string_view text);
  std::string to_json() const;

  static std::string shard_name(int64_t rank);
};

/// Adds the checksum of a manifest's content to it.
std::string seal_manifest(Json content);

}  // namespace rhea
