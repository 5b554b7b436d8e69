#pragma once

#include "rhea/framework/distributed/parallel_dims.h"

namespace rhea {

struct RecomputeOptions {
  enum class Mode : uint8_t { kNone, kSelective, kFull, kAuto };

  Mode mode = Mode::kNone;
  std::string selective_option = "2";
  bool offload_inputs = false;

  /// What `auto` has come to: the cheap activations of all blocks, and this many of every `auto_of` whole.
  size_t auto_blocks = 0, auto_of = 1;

  void describe(Schema& s);

  /// Whether the block at this place of its list keeps only its input, and runs again in the backward pass.
  bool recomputes_block(size_t index) const;

  /// Whether blocks drop just their cheap activations.
  bool recomputes_ops() const { return mode == Mode::kAuto || (mode == Mode::kSelective && selective_option == "op"); }
};

/// How a stage runs its passes.
struct StageOptions {
  RecomputeOptions recompute;
  ParallelismOptions::Reshard reshard = ParallelismOptions::Reshard::kDefault;
  bool bucket_blocks = true;
  bool gathers_quantized = true;  ///< parallelism.fsdp_float8_all_gather.
};

}  // namespace rhea
