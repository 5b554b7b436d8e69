#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

/// Whether a GPU routes tokens and multiplies by experts with rhea's own kernels, in place of LibTorch's. These have
/// not run on a GPU yet, so this is false unless RHEA_OWN_EXPERT_KERNELS is 1. It must not change during a step.
bool& own_expert_kernels();

inline bool takes_own_expert_kernel(const Tensor& x) { return x.is_cuda() && own_expert_kernels(); }

}  // namespace rhea::kernels
