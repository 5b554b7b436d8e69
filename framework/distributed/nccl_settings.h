#pragma once

#include "rhea/framework/distributed/launch.h"

namespace rhea {

/// The variables that rhea sets for an NCCL of this version (22809 for 2.28.9). It leaves out any that the user has
/// chosen, in the environment or in one of NCCL's config files.
Environment nccl_settings(int version, const Environment& environment);

/// For a job on several hosts. Throws InputError if that version of NCCL is known to hang on this kind of processor.
void require_sound_nccl(int version, std::string_view processor);

/// About what NCCL allocates on a GPU for each communicator, outside LibTorch's allocator.
constexpr double kCommunicatorBytes = 0.5e9;

}  // namespace rhea
