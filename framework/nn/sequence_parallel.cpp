#include "rhea/framework/nn/sequence_parallel.h"

#include "rhea/framework/nn/autograd.h"

namespace rhea {
namespace {

using Collective = std::function<Tensor(const Mesh&, const Tensor&)>;

Tensor summed_copy(const Mesh& mesh, const Tensor& x) {
  Tensor copy = x.clone(at::MemoryFormat::Contiguous);
  mesh.all_reduce(copy);
  return copy;
}

Tensor exchange(const Tensor& x, const Mesh& tp, const Collective& forward, const Collective& backward) {
  if (tp.size() == 1) return x;
  return differentiable(
      {x}, [&] { return Forward{{forward(tp, x)}}; },
      [tp, backward](const Tensors& grads, const Tensors& /*saved*/) { return Tensors{backward(tp, grads[0])}; })[0];
}

}  // namespace

Tensor gather_tokens(const Tensor& share, const Mesh& tp) {
  return exchange(share, tp, &Mesh::all_gather, &Mesh::reduce_scatter);
}

Tensor scatter_tokens(const Tensor& partial, const Mesh& tp) {
  return exchange(partial, tp, &Mesh::reduce_scatter, &Mesh::all_gather);
}

Tensor sum_over_ranks(const Tensor& x, const Mesh& tp) { return exchange(x, tp, summed_copy, summed_copy); }

}  // namespace rhea
