#pragma once

#include "rhea/framework/checkpoint/shard_file.h"
#include "rhea/framework/checkpoint/state.h"
#include "rhea/framework/config/value.h"

namespace rhea {

/// Reads any part of any tensor of a checkpoint, whichever mesh wrote it. All failures are InputErrors that name a
/// file.
class CheckpointReader {
 public:
  /// Which shards must be there in full. One rank of a job checks them all; if each did, that would take ranks x ranks
  /// requests to the file system. kAll also keeps them open, so that the run which wrote them may prune them meanwhile.
  enum class Shards : uint8_t { kAll, kThoseRead };

  /// `folder` is one step's. Checks the manifest.
  explicit CheckpointReader(fs::path folder, Shards checked = Shards::kAll);

  const fs::path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }
  const Value& config() const;
  DataTokenizer data_tokenizer() const;
  bool holds(const std::string& prefix) const;

  /// Fills `target` with the part `box` of a tensor.
  void read(const std::string& name, const Box& box, const Tensor& target);

  /// Reads everything, to find any damage.
  void verify();

  /// Fills the tensors whose names begin with `prefix`. The checkpoint must have just those, with their shapes;
  /// otherwise a CheckpointMisfit ends with `advice`.
  void load(const State& state, const std::string& prefix, std::string_view advice);

  /// The same for one tensor, beside which the checkpoint may have any others.
  void load_one(const std::string& name, const ShardedTensor& tensor, std::string_view advice);

  /// Loads the masters and buffers, and refreshes the compute copies. Under LoRA, that is the adapters or their base,
  /// whichever the checkpoint holds.
  void load_model(const Module& model);

  /// For a name under kModelPrefix: the tensor that sampling and export take in its place, which may be the same.
  std::string evaluated_name(const std::string& name) const;

  /// load_model(), with those.
  void load_evaluated_model(const Module& model);

 private:
  File open_shard(int64_t rank) const;
  const ShardReader& shard(int64_t rank);

  fs::path folder_;
  Manifest manifest_;
  mutable std::optional<Value> config_;  // Parsed on first use.
  std::map<int64_t, File> unread_;
  std::map<int64_t, ShardReader> shards_;
};

/// Opens the step that `find` names. A running job may prune that step before it is open, and `find` is then asked
/// again.
CheckpointReader open_despite_pruning(const std::function<fs::path()>& find);

/// Opens a step's folder, or the newest step of a checkpoint folder or of a dump folder, which has them in `subfolder`.
/// An error calls the path `key`.
CheckpointReader open_checkpoint_at(const fs::path& path, std::string_view key,
                                    const std::string& subfolder = "checkpoint");

}  // namespace rhea
