#include "rhea/framework/optim/matrix_rule.h"

#include <ATen/ATen.h>

#include "rhea/framework/runtime/device_struct.h"
#include "rhea/kernels/matrix_step/matrix_step.h"

namespace rhea {

using kernels::UpdateControl;

Tensor MatrixBatch::gradients() const {
  const Tensor factor = DeviceStruct<UpdateControl>(control)[&UpdateControl::grad_factor];
  return at::stack(grads).to(at::kFloat).mul_(factor).masked_fill_(skipped(), 0);
}

Matrices MatrixBatch::accumulate(const Tensor& momentum, const Momentum& weights) const {
  auto [x, norms] = kernels::accumulate_momentum(grads, momentum, weights, control, plan.dtype);
  return {std::move(x), layout, std::move(norms)};
}

void MatrixBatch::commit(const Tensor& target, const Tensor& value) const {
  target.copy_(at::where(skipped(), target, value));
}

Tensor MatrixBatch::skipped() const { return DeviceStruct<UpdateControl>(control)[&UpdateControl::skip] != 0; }

}  // namespace rhea
