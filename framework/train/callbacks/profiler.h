#pragma once

#include <filesystem>

#include "rhea/framework/config/schema.h"
#include "rhea/framework/runtime/trace.h"
#include "rhea/framework/train/callback.h"

namespace rhea {

struct ProfilingOptions {
  bool enable_profiling = false;
  int64_t profile_freq = 10;

  void describe(Schema& s);
};

/// Traces every profile_freq-th step into <dump_folder>/profile/step-N/rank-R.json, which Perfetto opens.
class Profiler final : public Callback {
 public:
  void after_step(Trainer& trainer) override;

 private:
  std::optional<Trace> trace_;
};

}  // namespace rhea
