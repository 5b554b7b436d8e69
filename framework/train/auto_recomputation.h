#pragma once

#include "rhea/framework/train/plan.h"

namespace rhea {

/// Under `activation_checkpoint.mode: auto`, sets the least recomputation with which the plan stays within the memory
/// limit of a device with `device_bytes`, and returns a sentence that says what it is. Otherwise it returns nothing.
std::string fit_recomputation(Options& options, int world_size, at::ScalarType dtype, double device_bytes);

}  // namespace rhea
