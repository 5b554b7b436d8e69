#pragma once

#include "rhea/framework/distributed/launch.h"

namespace rhea {

/// The variables that rhea sets for an NCCL of this version (22809 for 2.28.9). It leaves out any that the user has
/// chosen, in the environment or in one of NCCL's config files.
Environment nccl_settings(int version, const Environment& environment);

}  // namespace rhea
