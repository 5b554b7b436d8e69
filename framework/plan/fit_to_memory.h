#pragma once

#include "rhea/framework/job/step.h"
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

/// The plan of a job that is about to start. Throws if the device cannot run it.
Plan plan_to_run(const Options& options, int world_size, at::Device device, at::ScalarType dtype);

/// Throws InputError on every rank unless each host has the memory that its ranks will offload to, or save through.
/// Linux would grant that memory, and kill the job later.
void require_host_memory(const Plan& plan, const ParallelDims& dims, World& world);

// What the ranks settle once they have seen the first step, and before the second is captured.

/// Before the first step: gives every rank the kernels that earlier runs of rank 0 have found fastest.
void recall_product_choices(World& world, at::Device device);

/// After it. All ranks take the same kernel for each product, and rank 0 writes those to its cache. FSDP keeps between
/// passes what the memory allows.
void tune_after_first_step(TrainStep& step, const Options& options, World& world, Logger& logger);

}  // namespace rhea
