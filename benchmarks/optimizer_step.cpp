// Optimizer steps on a model's block matrices, the multi-tensor kernels, and norm tracking.
#include <ATen/ATen.h>

#include <iostream>

#include "benchmarks.h"
#include "rhea/framework/job/step.h"
#include "rhea/framework/metrics/norms.h"
#include "rhea/framework/runtime/step_graph.h"
#include "rhea/kernels/multi_tensor/multi_tensor.h"

namespace rhea {
namespace {

/// With random gradients.
Parameters block_matrices(const Model& model) {
  Parameters matrices = model.parameters();
  std::erase_if(matrices, [](const Parameter* parameter) { return parameter->role != Role::kMatrix; });
  for (Parameter* parameter : matrices) {
    parameter->has_grad = true;
    parameter->grad.local().normal_();
  }
  return matrices;
}

}  // namespace

void time_optimizers() {
  const Options options(Config().set("model.flavor", "1b"));
  Context context{.device = kGpu, .dtype = at::kBFloat16, .max_length = 1};
  const std::unique_ptr<Model> model = options.model.factory->build(context);
  const Parameters matrices = block_matrices(*model);
  Tensors grads;
  for (const Parameter* parameter : matrices) grads.push_back(parameter->grad.local());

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

// Each step is a replay, and every tenth is followed by a refresh.
void time_soap() {
  constexpr int kSteps = 30;
  for (const std::string name : {"soap", "kl_soap", "kl_shampoo"}) {
    const Options options(Config().set("model.flavor", "160m").set("optimizer.name", name));
    Context context{.device = kGpu, .dtype = at::kBFloat16, .max_length = 1};
    const std::unique_ptr<Model> model = options.model.factory->build(context);
    Optimizer optimizer(block_matrices(*model), options.optimizer, context.dims);
    const Tensor one = at::ones({1}, kGpu);
    const Tensor zero = 0 * one;
    Logger quiet;
    StepGraph graph([&] { optimizer.step({one, zero, one, one, zero, one}); }, Toggle::kOn, kGpu, quiet);
    const auto whole_step = [&] {
      optimizer.before_step(1);
      graph.run();
      optimizer.after_step();
    };
    milliseconds_for(kSteps, whole_step);
    std::cout << name << ": " << fixed(milliseconds_for(kSteps, whole_step), 4) << '\n';
    std::cout << name << " without refreshes: " << fixed(milliseconds_for(kSteps, [&] { graph.run(); }), 4) << '\n';
  }
}

}  // namespace rhea
