// LibTorch's autograd as rhea uses it: a derivative is a lambda, and the backward pass runs on the calling thread.
#pragma once

#include <functional>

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

/// Runs `forward` without recording it, and records `backward` as its derivative. Layers call differentiable() instead,
/// which also checks that the caller is not the body of a compiled function.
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

}  // namespace rhea
