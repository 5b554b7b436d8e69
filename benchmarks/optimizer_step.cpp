// Optimizer steps on the 112 block matrices of the 1b model, the multi-tensor kernels, and norm tracking.
#include <ATen/ATen.h>

#include "benchmarks.h"
#include "rhea/framework/metrics/norms.h"
#include "rhea/framework/train/step.h"
#include "rhea/kernels/multi_tensor/multi_tensor.h"

namespace rhea {

void time_optimizers() {
  const Options options(Config().set("model.flavor", "1b"));
  Context context{.device = kGpu, .dtype = at::kBFloat16, .max_length = 1};
  const std::unique_ptr<Model> model = options.model.factory->build(context);
  Parameters matrices = model->parameters();
  std::erase_if(matrices, [](const Parameter* parameter) { return parameter->role != Role::kMatrix; });
  Tensors grads;
  for (Parameter* parameter : matrices) {
    parameter->has_grad = true;
    grads.push_back(parameter->grad.local().normal_());
  }

  const Tensor one = at::ones({1}, kGpu);
  const Tensor flag = one.new_zeros({1}, at::kInt);
  report("multi_tensor_scale", [&] { multi_tensor_scale(grads, grads, one, flag); });
  report("multi_tensor_l2_norm", [&] { multi_tensor_l2_norm(grads, one, flag); });
  for (const std::string name : {"adamw", "lion", "muon", "normuon", "dion2", "dion3", "scion"}) {
    Config config = Config().set("optimizer.name", name);
    if (name != "adamw" && name != "lion") config.set("optimizer.orthogonalizer", "gram");
    Optimizer optimizer(matrices, Options(config).optimizer, context.dims);
    report(name, [&] { optimizer.step({one, flag, one, one, flag, one}); });
  }
  const Tensor head = model->head().parameters()[0]->master.local();
  report("default norms of the head", [&] { matrix_norms(head, options.metrics.norms.norms); }, Toggle::kOff);
}

}  // namespace rhea
