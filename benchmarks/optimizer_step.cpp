// Times optimizer steps on the 112 block matrices of the 1b model, the multi-tensor kernels, and norm tracking.
// Prints one line of "name: milliseconds" for each. optimizer_step.py runs this beside PyTorch.
#include <ATen/ATen.h>

#include <iostream>

#include "rhea/framework/metrics/norms.h"
#include "rhea/framework/train/step.h"
#include "rhea/kernels/multi_tensor/multi_tensor.h"

namespace rhea {
namespace {

using Clock = std::chrono::steady_clock;

const at::Device kGpu(at::kCUDA, 0);

double milliseconds_for(int calls, const std::function<void()>& function) {
  const auto wait = [] { at::zeros({}, kGpu).item(); };
  wait();
  const auto start = Clock::now();
  for (int call = 0; call < calls; ++call) function();
  wait();
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count() / calls;
}

/// The median of five windows of graph replays, after one more that lets the power limit take hold.
void report(const std::string& name, const std::function<void()>& function, Toggle graph = Toggle::kOn) {
  constexpr double kWindowMs = 300;
  Logger quiet;
  StepGraph step(function, graph, kGpu, quiet);
  const auto run = [&] { step.run(); };
  milliseconds_for(2, run);
  const auto calls = static_cast<int>(std::ceil(kWindowMs / milliseconds_for(1, run)));
  milliseconds_for(calls, run);
  std::array<double, 5> windows{};
  for (double& window : windows) window = milliseconds_for(calls, run);
  std::ranges::sort(windows);
  std::cout << name << ": " << fixed(windows[2], 2) << '\n';
}

void run_all() {
  const Options options(Config().set("model.flavor", "1b"));
  Context context{.device = choose_device(DeviceChoice::kCuda, 0), .dtype = at::kBFloat16, .max_length = 1};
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

}  // namespace
}  // namespace rhea

int main() {
  try {
    rhea::run_all();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
