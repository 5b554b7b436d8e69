#include "rhea/framework/parallel/recompute_block.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/blocks.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/framework/runtime/step_graph.h"

namespace rhea {
namespace {

/// Runs a block, and later runs it again in the same way: on the same inputs and random numbers, and with gradients on.
class Rerun {
 public:
  Rerun(std::function<void(Residual&)> block, std::string name, Boundary inputs, at::Device device)
      : block_(std::move(block)),
        name_(std::move(name)),
        input_names_(differentiable_names(inputs)),
        constants_(std::move(inputs)),
        generator_(at::globalContext().defaultGenerator(device.is_meta() ? at::kCPU : device)),
        first_state_(generator_.get_state()) {
    for (const std::string& input : input_names_) constants_.erase(input);
    for (const auto& [side, tensor] : constants_) versions_[side] = tensor._version();
  }

  const Strings& input_names() const { return input_names_; }

  /// `leaves` are the inputs that need a gradient.
  Boundary run(const Tensors& leaves) const {
    const at::AutoGradMode recording(true);
    Residual x = residual_of(with_tensors(constants_, input_names_, leaves));
    block_(x);
    return boundary_of(std::move(x));
  }

  Boundary run_again(const Tensors& leaves) {
    for (const auto& [side, tensor] : constants_) {
      if (tensor._version() == versions_[side]) continue;
      throw InputError("the block ", name_, " cannot be recomputed, because the side tensor ", quote(side),
                       " has been changed in place. Give set_side() a new tensor instead.");
    }
    const auto restore = c10::make_scope_exit([&, now = generator_.get_state()] { generator_.set_state(now); });
    generator_.set_state(first_state_);
    return run(leaves);
  }

 private:
  std::function<void(Residual&)> block_;
  std::string name_;
  Strings input_names_;
  Boundary constants_;  // The side tensors without a gradient.
  std::map<std::string, int64_t> versions_;
  at::Generator generator_;
  Tensor first_state_;
};

Tensors as_leaves(Tensors tensors) {
  for (Tensor& tensor : tensors) tensor = tensor.detach().requires_grad_();
  return tensors;
}

/// What is compared of a block's result. Keeping all of it until the backward pass would undo an offload.
Tensor to_compare(const Tensor& result, bool is_offloading) {
  constexpr int64_t kStride = 251;  // A prime, so that it meets all columns.
  return is_offloading && result.defined() ? result.detach().flatten().slice(0, 0, {}, kStride).clone() : result;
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
                               bool checked, InputOffload* offload) {
  const Boundary inputs = boundary_of(std::move(x));
  const auto rerun = std::make_shared<Rerun>(block, name, inputs, inputs.at(kStream).device());
  const Strings& names = rerun->input_names();
  const Tensors needing_gradient = tensors_of(inputs, names);
  const size_t stream = std::ranges::find(names, kStream) - names.begin();
  const auto parked = offload != nullptr && stream < names.size() ? offload->park(needing_gradient[stream]) : nullptr;

  // The first run records a graph too, and throws it away. So the block cannot tell the two runs apart, and the graph
  // shows which side tensors need a gradient.
  const uint64_t first_node = at::sequence_number::peek();
  Boundary outputs = rerun->run(as_leaves(needing_gradient));
  Tensors saved_inputs = needing_gradient;
  if (parked) {
    parked->leave_device();
    saved_inputs[stream].reset();
  }
  const Strings output_names = differentiable_names(outputs);
  // The graph itself may live on, in a tensor that the model keeps to look at, so what it has saved is freed here.
  visit_graph(tensors_of(outputs, output_names), first_node,
              [](torch::autograd::Node& node) { node.release_variables(); });
  const auto first_outputs = std::make_shared<Boundary>(checked ? detached(outputs) : Boundary());
  std::map<std::string, int64_t> versions;  // A result that later code changes in place cannot be compared.
  for (auto& [output, tensor] : *first_outputs) {
    tensor = to_compare(tensor, parked != nullptr);
    versions[output] = tensor._version();
  }

  const auto forward = [&] {
    Tensors values = tensors_of(outputs, output_names);
    for (Tensor& value : values) value = value.detach();
    return Forward{values, saved_inputs};
  };
  const auto backward = [rerun, first_outputs, versions, name, parked, stream](const Tensors& grads, Tensors saved) {
    if (parked) saved[stream] = parked->fetch();
    const Tensors leaves = as_leaves(std::move(saved));
    const Boundary again = rerun->run_again(leaves);
    const Tensors results = tensors_of(again, differentiable_names(again));
    const auto has_changed = [&](const auto& first) {
      return first.second._version() == versions.at(first.first) &&
             differs(first.second, to_compare(tensors_of(again, {first.first})[0], parked != nullptr));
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
  const Tensors results = differentiable(needing_gradient, forward, backward);
  return residual_of(with_tensors(std::move(outputs), output_names, results));
}

}  // namespace rhea
