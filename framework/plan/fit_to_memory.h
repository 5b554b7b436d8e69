#pragma once

#include "rhea/framework/plan/plan.h"

namespace rhea {

struct MemoryChoice {
  std::string what;  ///< Every rank must make the same choice.
  double peak_bytes, limit_bytes;

  bool fits() const { return peak_bytes <= limit_bytes; }
  std::string to_string() const;
};

/// Settles the options that are `auto`, so that the plan stays within the memory limit of a device with `device_bytes`.
/// `parallelism.expert_dispatch` becomes `exact` if fixed messages do not fit, and `activation_checkpoint.mode` then
/// becomes the least recomputation that does.
std::vector<MemoryChoice> fit_to_memory(Options& options, int world_size, at::ScalarType dtype, double device_bytes);

}  // namespace rhea
