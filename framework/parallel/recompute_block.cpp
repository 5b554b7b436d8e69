#include "rhea/framework/parallel/recompute_block.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <c10/util/ScopeExit.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/autograd.h"
#include "rhea/framework/parallel/boundary.h"
#include "rhea/framework/runtime/host_transfer.h"

namespace rhea::parallel {
namespace {

/// What the second run of a block needs from the first.
class Rerun {
 public:
  Rerun(std::function<void(Residual&)> block, Boundary inputs, at::Device device)
      : block_(std::move(block)),
        input_names_(differentiable_names(inputs)),
        constants_(std::move(inputs)),
        generator_(at::globalContext().defaultGenerator(device.is_meta() ? at::kCPU : device)),
        first_state_(generator_.get_state()) {
    for (const std::string& name : input_names_) constants_.erase(name);
  }

  const Strings& input_names() const { return input_names_; }

  Boundary run(const Tensors& inputs) const {
    Residual x = residual_of(with_tensors(constants_, input_names_, inputs));
    block_(x);
    return boundary_of(std::move(x));
  }

  Boundary run_again(const Tensors& inputs) {
    const auto restore = c10::make_scope_exit([&, now = generator_.get_state()] { generator_.set_state(now); });
    generator_.set_state(first_state_);
    return run(inputs);
  }

  /// All outputs but the side tensors that came in without a gradient and are only handed on.
  Strings output_names(const Boundary& outputs) const {
    Strings names;
    for (const auto& [name, tensor] : outputs) {
      if (!constants_.contains(name) || !tensor.is_same(constants_.at(name))) names.push_back(name);
    }
    return names;
  }

 private:
  std::function<void(Residual&)> block_;
  Strings input_names_;
  Boundary constants_;
  at::Generator generator_;
  Tensor first_state_;
};

Tensors as_leaves(Tensors tensors) {
  for (Tensor& tensor : tensors) tensor = tensor.detach().requires_grad_();
  return tensors;
}

/// Allows for the last bit, in which a kernel that adds in no fixed order may differ from itself.
bool differs(const Tensor& first, const Tensor& second) {
  if (!second.defined() || first.sizes() != second.sizes()) return true;
  if (first.is_meta() || !first.is_floating_point()) return false;
  const at::NoGradGuard no_grad;
  const auto norm = [](const Tensor& x) {
    return at::linalg_vector_norm(x, 2, {}, false, at::toOpMathType(x.scalar_type()));
  };
  const double tolerance = first.element_size() > 2 ? 1e-5 : 0x1p-8;
  return copy_to_host(norm(second - first) > tolerance * norm(first)).item<bool>();
}

}  // namespace

Residual recompute_in_backward(Residual x, const std::function<void(Residual&)>& block, const std::string& name,
                               bool checked) {
  const Boundary inputs = boundary_of(std::move(x));
  const auto rerun = std::make_shared<Rerun>(block, inputs, inputs.at(kStream).device());
  const Tensors saved_inputs = tensors_of(inputs, rerun->input_names());
  const auto first_outputs = std::make_shared<Boundary>();  // Kept only for the check.
  Boundary outputs;
  Strings output_names;

  const auto forward = [&] {
    const at::AutoGradMode recording(checked);
    outputs = rerun->run(checked ? as_leaves(saved_inputs) : saved_inputs);
    output_names = rerun->output_names(outputs);
    Tensors results = tensors_of(outputs, output_names);
    for (size_t i = 0; checked && i < results.size(); ++i) {
      (*first_outputs)[output_names[i]] = results[i].detach();
      results[i] = results[i].detach();
    }
    return Forward{results, saved_inputs};
  };
  const auto backward = [rerun, first_outputs, name](const Tensors& grads, const Tensors& saved) {
    const at::AutoGradMode recording(true);
    const Tensors leaves = as_leaves(saved);
    const Boundary again = rerun->run_again(leaves);
    const Tensors results = tensors_of(again, rerun->output_names(again));
    const auto has_changed = [&](const auto& first) {
      return differs(first.second, tensors_of(again, {first.first})[0]);
    };
    if (results.size() != grads.size() || std::ranges::any_of(std::exchange(*first_outputs, {}), has_changed)) {
      throw InputError("the block ", name,
                       " gives another result when it is recomputed, so it reads something that has ",
                       "changed since its forward pass. Hand tensors between blocks with Residual::set_side(), or set ",
                       "activation_checkpoint.mode=none.");
    }
    backpropagate(results, grads);
    Tensors input_grads;
    for (const Tensor& leaf : leaves) input_grads.push_back(leaf.grad());
    return input_grads;
  };
  const Tensors results = differentiable(saved_inputs, forward, backward);
  return residual_of(with_tensors(std::move(outputs), output_names, results));
}

}  // namespace rhea::parallel
