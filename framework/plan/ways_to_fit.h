// What a job that does not fit its GPU could change, and what to tell a user who is out of memory.
#pragma once

#include "rhea/framework/plan/plan.h"

namespace rhea {

/// Settings under which a job's plan stays within its memory limit. They keep the model, the mesh and a step's batch.
struct WayToFit {
  Strings overrides;  ///< Such as "--optimizer.master_bits=24".
  bool changes_numerics;
  double peak_bytes, host_bytes;
};

/// The way that is estimated to be the fastest and, if that changes the numerics, the fastest that does not. It is
/// empty if there is none. `plan` is the job's own.
std::vector<WayToFit> ways_to_fit(const Options& options, const Plan& plan, double limit_bytes);

/// Those ways in words, or else what is left to do.
std::string advice_to_fit(const Options& options, const Plan& plan, double limit_bytes);

std::string memory_advice(const Options& options, const Plan& plan, const DeviceInfo& device);

}  // namespace rhea
