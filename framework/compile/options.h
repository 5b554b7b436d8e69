#pragma once

#include "rhea/framework/compile/compile.h"
#include "rhea/framework/config/schema.h"

namespace rhea {

struct CompileOptions {
  Toggle cuda_graph = Toggle::kAuto;
  Strings passes{"transformer_block_bucketing"};
  CompileSettings functions;

  void describe(Schema& s);
  bool buckets_blocks() const { return !passes.empty(); }

  /// The back end for rhea::compile. Throws InputError if this build lacks it.
  std::shared_ptr<CompileBackend> backend(std::shared_ptr<Logger> logger) const;
};

}  // namespace rhea
