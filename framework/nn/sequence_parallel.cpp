#include "rhea/framework/nn/sequence_parallel.h"

#include "rhea/framework/nn/autograd.h"

namespace rhea {
namespace {

using Collective = Tensor (Mesh::*)(const Tensor&) const;

Tensor exchange(const Tensor& x, const Mesh& tp, Collective forward, Collective backward) {
  if (tp.size() == 1) return x;
  return differentiable(
      {x}, [&] { return Forward{{(tp.*forward)(x)}}; },
      [tp, backward](const Tensors& grads, const Tensors& /*saved*/) { return Tensors{(tp.*backward)(grads[0])}; })[0];
}

}  // namespace

Tensor gather_tokens(const Tensor& share, const Mesh& tp) {
  return exchange(share, tp, &Mesh::all_gather, &Mesh::reduce_scatter);
}

Tensor scatter_tokens(const Tensor& partial, const Mesh& tp) {
  return exchange(partial, tp, &Mesh::reduce_scatter, &Mesh::all_gather);
}

}  // namespace rhea
