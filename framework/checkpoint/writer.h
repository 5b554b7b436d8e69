#pragma once

#include <future>

#include "rhea/framework/checkpoint/folder.h"
#include "rhea/framework/checkpoint/shard_file.h"
#include "rhea/framework/checkpoint/state.h"
#include "rhea/framework/distributed/world.h"

namespace rhea {

/// Saves a state again and again. Of the ranks that hold the same shard, the first writes it. Every rank makes the same
/// calls, and a failure on one is thrown on all.
class CheckpointWriter {
 public:
  /// With `in_background` it sets aside host memory for a copy of this rank's shards.
  CheckpointWriter(const State& state, CheckpointFolder folder, World& world, bool in_background);

  /// Returns when training may change the state again. Then only `keep_latest` checkpoints remain, unless that is 0.
  /// `manifest` says what the run was; its shards and tensors are filled in here.
  void save(Manifest manifest, int64_t keep_latest);

  /// Waits until the last save is durable, and throws its failure.
  void wait();

  /// The same, if that save has ended; otherwise nothing.
  void poll();

 private:
  /// This rank's part of one tensor. A compact one is saved decoded, so that it loads under any other setting.
  struct Piece {
    kernels::CompactTensor live;
    Tensors chunks;  // Its bytes, and after them those of its `extra`: the live ones, or a copy on the host.

    Tensors chunks_to_save() const;
  };

  void take_copy();
  void write(Manifest manifest, int64_t keep_latest) const;

  CheckpointFolder folder_;
  World& world_;
  bool in_background_;
  std::map<std::string, Manifest::Entry> entries_;
  TensorTypes types_;
  std::vector<Piece> pieces_;
  std::future<void> pending_;  // Last, so that its thread is joined first.
};

}  // namespace rhea
