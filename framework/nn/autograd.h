// Autograd functions written as a pair of lambdas.
#pragma once

#include <functional>

#include "rhea/kernels/common/tensor.h"

namespace rhea {

struct Forward {
  Tensors outputs;
  Tensors saved;  ///< Handed to the backward function, and freed after it. May hold undefined tensors.
};

/// Takes the outputs' gradients (contiguous; undefined for an unused output) and returns the inputs'.
using Backward = std::function<Tensors(const Tensors& grads, const Tensors& saved)>;

/// Runs `forward` without recording it, and records `backward` as its derivative. `backward` runs even if no input
/// needs a gradient, because a layer's weights are not among the inputs: their gradients go straight to fp32.
Tensors differentiable(const Tensors& inputs, const std::function<Forward()>& forward, Backward backward);

/// The same without its one check, that the caller is not the body of a compiled function. For compile back ends.
Tensors record_derivative(const Tensors& inputs, const std::function<Forward()>& forward, Backward backward);

/// Returns `inputs`, and calls `hook` when the backward pass has all their gradients.
Tensors on_backward(const Tensors& inputs, std::function<void()> hook);

/// Runs the backward pass on this thread. Outputs whose gradient is undefined are passed over.
void backpropagate(const Tensors& outputs, const Tensors& grads);

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

/// Frees a tensor's memory, and later gives it new memory, while saved references to it and its views stay valid.
void free_storage(const Tensor& tensor);
void allocate_storage(const Tensor& tensor);

}  // namespace rhea
