#pragma once

#include <functional>

#include "rhea/framework/nn/residual.h"

namespace rhea::parallel {

/// Activation checkpointing: runs `block` without keeping its activations, and runs it again in the backward pass, with
/// the same random numbers.
///
/// A `checked` block records its history the first time too, so that a HandoverCheck sees which of its tensors carry a
/// gradient, and its second result must equal its first. Otherwise an InputError names it as `name`.
Residual recompute_in_backward(Residual x, const std::function<void(Residual&)>& block, const std::string& name,
                               bool checked);

}  // namespace rhea::parallel
