#pragma once

#include "rhea/framework/config/schema.h"
#include "rhea/framework/distributed/mesh.h"

namespace rhea {

struct ExpertDispatchOptions {
  enum class Mode : uint8_t { kAuto, kFixed, kExact };

  Mode mode = Mode::kAuto;
  std::optional<double> capacity_factor;
};

struct PipelineOptions {
  enum class Order : uint8_t { kOneFOneB, kInterleaved, kZeroBubbleV };

  int degree = 1;
  Order schedule = Order::kOneFOneB;
  int64_t microbatch_size = 1;
  std::optional<int64_t> layers_per_stage;
  int64_t first_stage_less_layers = 1, last_stage_less_layers = 1;

  void describe(Schema& s);
  std::string schedule_name() const;
};

struct ParallelismOptions {
  enum class Reshard : uint8_t { kDefault, kAlways, kNever };
  enum class Keep : uint8_t { kNothing, kWeights, kWeightsAndGradients };

  int replicate = 1, shard = -1, tensor = 1, expert = 1;
  Reshard reshard_after_forward = Reshard::kDefault;
  ExpertDispatchOptions dispatch;
  PipelineOptions pipeline;
  int context = 1;
  std::optional<Keep> keep;  ///< Without it, the memory decides.
  bool gathers_float8 = true;
  int tensor_chunks = 0;
  std::optional<double> expert_kept_load = 1.25;

  void describe(Schema& s);
};

/// The job's ranks as a grid of pp x dp_replicate x dp_shard x tp, tp varying fastest. Context parallelism is the
/// inner part of dp_shard, so its ranks share the weights too. Expert parallelism regroups dp_shard x tp as efsdp x ep.
struct ParallelDims {
  ParallelDims() : ParallelDims({}, 1, 0) {}

  /// Throws InputError, with the numbers, if the degrees do not fit the world size.
  ParallelDims(const ParallelismOptions& options, int world_size, int rank);

  /// Attaches a communicator to each mesh of more than one rank.
  void connect(const std::function<std::shared_ptr<Communicator>(const Mesh&)>& communicator_for);

  std::string to_string() const;

  Mesh world;
  Mesh batch;  ///< dp_replicate x dp_shard / cp: the ranks that see different samples.
  Mesh model;  ///< dp_shard x tp: the ranks that together hold one copy of the model, or of a pipeline rank's part.
  Mesh dp_replicate, dp_shard, tp, ep, efsdp;
  Mesh pp;
  Mesh pp_ends;  ///< The first and the last rank of pp, which share a tied embedding. Of size 1 on the ranks between.
  Mesh cp;       ///< The ranks that share each sequence.
  Mesh dp_shard_gradients, efsdp_gradients;  ///< The same ranks as dp_shard and efsdp, for the reductions.
};

}  // namespace rhea
