#pragma once

#include <filesystem>

#include "rhea/framework/job/callback.h"
#include "rhea/framework/runtime/trace.h"

namespace rhea {

/// Traces every profile_freq-th step into <dump_folder>/profile/step-N/rank-R.json, which Perfetto opens.
class Profiler final : public Callback {
 public:
  void after_step(Trainer& trainer) override;

 private:
  std::optional<Trace> trace_;
};

}  // namespace rhea
