#pragma once

#include "rhea/framework/distributed/parallel_dims.h"

namespace rhea {

struct RecomputeOptions {
  enum class Mode : uint8_t { kNone, kSelective, kFull };

  Mode mode = Mode::kNone;
  std::string selective_option = "2";

  void describe(Schema& s);

  /// Whether the block at this place of its list keeps only its input, and runs again in the backward pass.
  bool recomputes_block(size_t index) const;

  /// Whether blocks drop just their cheap activations.
  bool recomputes_ops() const { return mode == Mode::kSelective && selective_option == "op"; }
};

namespace parallel {

/// How a stage runs its passes.
struct StageOptions {
  RecomputeOptions recompute;
  ParallelismOptions::Reshard reshard = ParallelismOptions::Reshard::kDefault;
  bool bucket_blocks = true;
};

}  // namespace parallel
}  // namespace rhea
