#pragma once

#include "rhea/framework/checkpoint/shard_file.h"
#include "rhea/framework/checkpoint/state.h"
#include "rhea/framework/config/value.h"

namespace rhea {

/// Reads any part of any tensor of a checkpoint, whichever mesh wrote it. All failures are InputErrors that name a
/// file.
class CheckpointReader {
 public:
  /// `folder` is one step's. Checks the manifest, and that every shard is there in full.
  explicit CheckpointReader(fs::path folder);

  const fs::path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }
  Value config() const { return parse_resolved(manifest_.config, folder_); }
  bool holds(const std::string& prefix) const;

  /// Fills `target` with the part `box` of a tensor.
  void read(const std::string& name, const Box& box, const Tensor& target);

  /// Fills the tensors whose names begin with `prefix`. The checkpoint must have just those, with their shapes;
  /// otherwise a CheckpointMisfit ends with `advice`.
  void load(const State& state, const std::string& prefix, std::string_view advice);

  /// Loads the masters and buffers, and refreshes the compute copies.
  void load_model(const Module& model);

 private:
  const ShardReader& shard(int rank);

  fs::path folder_;
  Manifest manifest_;
  std::map<int, ShardReader> shards_;
};

}  // namespace rhea
