#pragma once

#include "rhea/framework/config/schema.h"
#include "rhea/framework/distributed/mesh.h"

namespace rhea {

struct ExpertDispatchOptions {
  enum class Mode : uint8_t { kAuto, kFixed, kExact };

  Mode mode = Mode::kAuto;
  std::optional<double> capacity_factor;
};

struct ParallelismOptions {
  enum class Reshard : uint8_t { kDefault, kAlways, kNever };

  int replicate = 1, shard = -1, tensor = 1, expert = 1;
  Reshard reshard_after_forward = Reshard::kDefault;
  ExpertDispatchOptions dispatch;

  void describe(Schema& s);
};

/// The job's ranks as a grid of dp_replicate x dp_shard x tp, tp varying fastest. Expert parallelism regroups
/// dp_shard x tp as efsdp x ep. Pipeline and context dimensions would be further strides.
struct ParallelDims {
  ParallelDims() : ParallelDims({}, 1, 0) {}

  /// Throws InputError, with the numbers, if the degrees do not fit the world size.
  ParallelDims(const ParallelismOptions& options, int world_size, int rank);

  /// Attaches a communicator to each mesh of more than one rank.
  void connect(const std::function<std::shared_ptr<Communicator>(const Mesh&)>& communicator_for);

  std::string to_string() const;

  Mesh world;
  Mesh batch;  ///< dp_replicate x dp_shard: the ranks that see different samples.
  Mesh model;  ///< dp_shard x tp: the ranks that together hold one copy of the model.
  Mesh dp_replicate, dp_shard, tp, ep, efsdp;
};

}  // namespace rhea
