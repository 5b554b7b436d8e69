// LibTorch's autograd as rhea uses it: a derivative is a lambda, and the backward pass runs on the calling thread.
#pragma once

#include <functional>
#include <source_location>

#include "rhea/kernels/common/tensor.h"

namespace torch::autograd {
struct Node;
}

namespace rhea {

struct Forward {
  Tensors outputs;
  Tensors saved;  ///< Handed to the backward function, and freed after it. May hold undefined tensors.
};

/// Takes the outputs' gradients (contiguous; undefined for an unused output) and returns the inputs'.
using Backward = std::function<Tensors(const Tensors& grads, const Tensors& saved)>;

/// differentiable() for the compiler itself, which may be inside the body of a compiled function.
Tensors record_derivative(const Tensors& inputs, const std::function<Forward()>& forward, Backward backward);

/// Runs the backward pass on this thread. Outputs whose gradient is undefined are passed over.
void backpropagate(const Tensors& outputs, const Tensors& grads);

/// Calls `visit` on each node of the graph behind `outputs` whose sequence number is at least `first_node`. Returns
/// whether the graph goes on into older nodes.
bool visit_graph(const Tensors& outputs, uint64_t first_node, const std::function<void(torch::autograd::Node&)>& visit);

/// Frees a tensor's memory, and later gives it new memory, while saved references to it and its views stay valid.
void free_storage(const Tensor& tensor);
void allocate_storage(const Tensor& tensor);

/// Whether free_storage() has taken its memory.
bool is_freed(const Tensor& tensor);

/// Whether this thread is in the body of a compiled function.
bool& is_inside_region();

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
