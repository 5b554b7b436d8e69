// What a job that does not fit its GPU could change, and what to tell a user who is out of memory.
#pragma once

#include "rhea/framework/distributed/world.h"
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

/// The plan of a job that is about to start. Throws if the device cannot run it.
Plan plan_to_run(const Options& options, int world_size, at::Device device, at::ScalarType dtype);

/// Throws InputError on every rank unless each host has the memory that its ranks will offload to, or save through.
/// Linux would grant that memory, and kill the job later.
void require_host_memory(const Plan& plan, const ParallelDims& dims, World& world);

}  // namespace rhea
