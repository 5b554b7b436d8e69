#include "rhea/framework/nn/autograd.h"

#include "rhea/framework/compile/compile.h"

namespace rhea {

Tensors differentiable(const Tensors& inputs, const std::function<Forward()>& forward, Backward backward) {
  if (is_inside_region())
    throw Error(
        "a compiled function cannot call a layer or Weight::tensor(). Call that outside, and pass the result in.");
  return record_derivative(inputs, forward, std::move(backward));
}

Tensors on_backward(const Tensors& inputs, std::function<void()> hook) {
  return differentiable(
      inputs, [&] { return Forward{inputs}; },
      [hook = std::move(hook)](const Tensors& grads, const Tensors& /*saved*/) {
        hook();
        return grads;
      });
}

}  // namespace rhea
