// Autograd functions written as a pair of lambdas.
#pragma once

#include <source_location>

#include "rhea/framework/runtime/autograd.h"

namespace rhea {

/// Runs `forward` without recording it, and records `backward` as its derivative. `backward` runs even if no input
/// needs a gradient, because a layer's weights are not among the inputs: their gradients go straight to their buffers.
/// A profile shows `backward` under the name of the calling function.
Tensors differentiable(const Tensors& inputs, const std::function<Forward()>& forward, Backward backward,
                       std::source_location caller = std::source_location::current());

/// Returns `inputs`, and calls `hook` when the backward pass has all their gradients.
Tensors on_backward(const Tensors& inputs, std::function<void()> hook);

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

}  // namespace rhea
