#include "rhea/framework/nn/model_metric.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/compile/compile.h"

namespace rhea {

bool ModelMetric::is_wanted() const {
  const PassState& pass = PassState::current();
  return slot_.defined() && pass.is_training && pass.block_run != PassState::BlockRun::kRecomputation;
}

void ModelMetric::report(const Tensor& values, double share) const {
  if (is_inside_region())
    throw Error("a compiled function cannot report the metric ", quote(name_),
                ". Return the values, and report them outside.");
  if (!is_wanted()) return;
  if (!values.defined() || values.device() != slot_.device()) {
    throw Error("the metric ", quote(name_), " needs a tensor on the model's device, ", slot_.device(),
                ", since a captured step would keep a value from the host for ever");
  }
  if (values.numel() == 0) return;
  const at::NoGradGuard no_grad;
  const Tensor x = values.is_floating_point() ? values.detach() : values.to(at::kDouble);
  const at::ScalarType wide = at::toOpMathType(x.scalar_type());
  const Tensor total = slot_[0];
  if (reduction_ == Reduction::kMax) {
    total.copy_(at::maximum(total, x.amax()));
  } else if (reduction_ == Reduction::kRootMeanSquare) {
    const Tensor norm = at::linalg_vector_norm(x, 2, {}, /*keepdim=*/false, wide);
    total.addcmul_(norm, norm, share);
  } else {
    total.add_(x.sum(at::IntArrayRef(), /*keepdim=*/false, wide), share);
  }
  slot_[1].add_(static_cast<double>(x.numel()) * share);
}

}  // namespace rhea
