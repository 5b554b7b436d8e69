#pragma once

#include <functional>

#include "rhea/framework/nn/blocks.h"
#include "rhea/framework/parallel/input_offload.h"

namespace rhea {

/// Activation checkpointing: runs `block` without keeping its activations, and runs it again in the backward pass, with
/// the same random numbers.
///
/// The second result of a `checked` block must equal its first, for which the host waits. Errors call the block `name`.
/// Unless `offload` is null, the stream waits there. Side tensors stay, since several blocks often share one.
Residual recompute_in_backward(Residual x, const std::function<void(Residual&)>& block, const std::string& name,
                               bool checked, InputOffload* offload);

}  // namespace rhea
