#include "rhea/framework/nn/torch_module.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "rhea/framework/runtime/torch_settings.h"
#include "rhea/kernels/random/counter.h"

namespace rhea {
namespace {

/// Autograd runs this as soon as it has a leaf's gradient, so before the block's gradients are reduced.
struct HandOver final : torch::autograd::PostAccumulateGradHook {
  explicit HandOver(Weight& target) : weight(target) {}
  void operator()(const Tensor& leaf) override {
    weight.add_gradient(std::exchange(leaf.mutable_grad(), {}).contiguous());
  }
  Weight& weight;
};

/// The module's own handles keep pointing at `tensor`. Unlike set_data(), this also reaches the meta device.
void point_at(const Tensor& tensor, const Tensor& memory) {
  tensor.unsafeGetTensorImpl()->shallow_copy_from(memory.variable_data().view(tensor.sizes()).getIntrusivePtr());
}

}  // namespace

AdoptedModule::AdoptedModule(const Scope& scope, const std::function<std::shared_ptr<torch::nn::Module>()>& make)
    : Module(scope) {
  {
    // Like rhea's own, its initial values depend on the seed and its name alone.
    const SeededGenerator seeded(at::kCPU, random_key(context().seed, path()));
    module_ = make();
  }
  for (const auto& entry : module_->named_parameters()) {
    const Tensor initial = at::atleast_1d(entry.value().detach());
    Weight& weight =
        add_weight({{entry.key(), initial.sizes().vec(), initial.dim() > 1 ? Role::kMatrix : Role::kVector}});
    weight.parameters()[0].master.assign(initial);
    weight.parameters()[0].refresh();
    const bool is_here = weight.parameters()[0].layout().placement().is_here();
    point_at(entry.value(), is_here ? weight.memory() : at::empty(initial.sizes(), at::kMeta));
    torch::autograd::impl::set_post_acc_grad_hooks(entry.value(), std::make_unique<HandOver>(weight));
  }
  for (const auto& entry : module_->named_buffers())
    point_at(entry.value(), add_buffer(entry.key(), entry.value().to(context().device, entry.value().scalar_type(),
                                                                     false, /*copy=*/true)));
}

torch::nn::Module& AdoptedModule::ready() const {
  for (Weight* weight : weights()) {
    weight->value();
    weight->expect_gradient();
  }
  // With one accumulating node for each call, the gradients of several calls meet in the weight's buffer. Autograd
  // would otherwise add them itself, in the compute dtype.
  for (const Tensor& parameter : module_->parameters()) torch::autograd::impl::set_grad_accumulator(parameter, {});
  module_->train(context().is_training);
  return *module_;
}

}  // namespace rhea
