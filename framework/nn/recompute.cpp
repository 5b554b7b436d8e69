#include "rhea/framework/nn/recompute.h"

#include <ATen/ATen.h>

#include "rhea/framework/nn/autograd.h"

namespace rhea {

Tensor recompute_in_backward(const Tensor& x, const std::function<Tensor(const Tensor&)>& function) {
  at::Generator generator = at::globalContext().defaultGenerator(x.is_meta() ? at::kCPU : x.device());
  const auto backward = [function, generator, at_first = generator.get_state()](const Tensors& grads,
                                                                                const Tensors& saved) mutable {
    const at::AutoGradMode recording(true);
    const Tensor input = saved[0].detach().requires_grad_();
    const Tensor now = generator.get_state();
    generator.set_state(at_first);
    const Tensor output = function(input);
    generator.set_state(now);
    backpropagate({output}, grads);
    return Tensors{input.grad()};
  };
  return differentiable({x}, [&] { return Forward{{function(x)}, {x}}; }, backward)[0];
}

void Recomputer::add(const Tensor& activation, std::function<Tensor()> restore) {
  entries_.push_back({activation.variable_data(), std::move(restore)});
}

void Recomputer::drop(const Tensors& outputs) {
  std::erase_if(entries_, [&](const Entry& entry) {
    return std::ranges::any_of(outputs, [&](const Tensor& output) { return output.is_alias_of(entry.activation); });
  });
  for (const Entry& entry : entries_) free_storage(entry.activation);
}

void Recomputer::restore() {
  for (const Entry& entry : std::exchange(entries_, {})) {
    const Tensor fresh = entry.restore();
    entry.activation.storage().set_data_ptr_noswap(fresh.storage().set_data_ptr({nullptr, fresh.device()}));
  }
}

}  // namespace rhea
