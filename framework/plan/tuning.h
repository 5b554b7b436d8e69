// What the ranks settle once they have seen the first step, and before the second is captured.
#pragma once

#include "rhea/framework/distributed/world.h"
#include "rhea/framework/job/step.h"

namespace rhea {

/// Before the first step: gives every rank the kernels that earlier runs of rank 0 have found fastest.
void recall_product_choices(World& world, at::Device device);

/// After it. All ranks take the same kernel for each product, and rank 0 writes those to its cache. FSDP keeps between
/// passes what the memory allows.
void tune_after_first_step(TrainStep& step, const Options& options, World& world, Logger& logger);

}  // namespace rhea
