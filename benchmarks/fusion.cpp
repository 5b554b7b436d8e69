// Forward and backward of four functions under rhea::compile. fusion.py has the same four in Python.
#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include <iostream>

#include "benchmarks.h"
#include "rhea/framework/compile/compile.h"

namespace rhea {

void time_fusion() {
  const auto normal = [](at::IntArrayRef shape) {
    return at::randn(shape, at::TensorOptions(kGpu).dtype(at::kBFloat16));
  };
  const Tensor grad = normal({16'384, 4096});
  const Tensor x = normal(grad.sizes()).requires_grad_();
  const Tensor up = normal(grad.sizes()).requires_grad_();
  const Tensor weight = normal({4096}).requires_grad_();
  const Tensor bias = normal({4096}).requires_grad_();
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);

  const auto time = [&](const std::string& name, const Tensors& inputs,
                        const std::function<Tensor(const Tensors&)>& function) {
    const auto compiled = compile(function, name);
    const auto step = [&] { torch::autograd::grad({compiled(inputs)}, inputs, {grad}); };
    std::cout << name << ", first call: " << milliseconds_for(1, step) << '\n';
    report(name, step);
  };
  time("RMSNorm x SiLU", {x, weight},
       [](const Tensors& t) { return at::silu(t[0] * (t[0].square().mean(-1, true) + 1e-5).rsqrt() * t[1]); });
  time("LayerNorm", {x, weight, bias}, [](const Tensors& t) { return at::layer_norm(t[0], {4096}, t[1], t[2]); });
  time("GeGLU", {x, up}, [](const Tensors& t) { return at::gelu(t[0]) * t[1]; });
  time("Soft-capped softmax", {x}, [](const Tensors& t) { return (30 * (t[0] / 30).tanh()).softmax(-1); });
}

}  // namespace rhea
