#include "rhea/framework/runtime/autograd.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <unordered_set>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

using torch::autograd::AutogradContext;

struct Closure : torch::CustomClassHolder {
  explicit Closure(Backward function) : backward(std::move(function)) {}
  Backward backward;
};

struct LambdaFunction : torch::autograd::Function<LambdaFunction> {
  static Tensors forward(AutogradContext* context, at::TensorList inputs, const Tensor& /*anchor*/,
                         const std::function<Forward()>* function, Backward* derivative) {
    Forward result = (*function)();
    context->set_materialize_grads(false);
    context->save_for_backward(result.saved);
    context->saved_data["inputs"] = std::ssize(inputs);
    context->saved_data["closure"] = c10::IValue::make_capsule(c10::make_intrusive<Closure>(std::move(*derivative)));
    return std::move(result.outputs);
  }

  static Tensors backward(AutogradContext* context, Tensors grads) {
    for (Tensor& grad : grads) grad = grad.defined() ? grad.contiguous() : grad;
    const auto closure = std::exchange(context->saved_data["closure"], {}).toCapsule();
    Tensors results;
    if (std::ranges::any_of(grads, &Tensor::defined))  // Otherwise the loss does not depend on this function.
      results = dynamic_cast<Closure&>(*closure).backward(grads, context->get_saved_variables());
    const auto inputs = static_cast<size_t>(context->saved_data["inputs"].toInt());
    results.resize((results.empty() ? inputs : results.size()) + 3);  // With forward's last three arguments.
    return results;
  }
};

/// With worker threads, a backward pass would miss this thread's graph capture, warning handler and cuDNN plans.
class SingleThreadedAutograd {
 public:
  SingleThreadedAutograd() { c10::AutogradState::get_tls_state().set_multithreading_enabled(false); }
  ~SingleThreadedAutograd() { c10::AutogradState::get_tls_state().set_multithreading_enabled(before_); }
  SingleThreadedAutograd(const SingleThreadedAutograd&) = delete;
  SingleThreadedAutograd& operator=(const SingleThreadedAutograd&) = delete;

 private:
  bool before_ = c10::AutogradState::get_tls_state().get_multithreading_enabled();
};

/// From "at::Tensor rhea::Linear::local(const rhea::Activation&)" to "Linear::local backward".
std::string node_name(std::string_view signature) {
  const size_t bracket = signature.find('(');
  std::string_view name =
      signature.substr(0, signature.substr(0, bracket).ends_with("operator") ? bracket + 2 : bracket);
  name = name.substr(name.rfind(' ') + 1);
  return str(name.substr(name.starts_with("rhea::") ? 6 : 0), " backward");
}

}  // namespace

Tensors record_derivative(const Tensors& inputs, const std::function<Forward()>& forward, Backward backward) {
  if (!at::GradMode::is_enabled()) return forward().outputs;
  const Tensor anchor = at::empty({0}).requires_grad_();
  return LambdaFunction::apply(at::TensorList(inputs), anchor, &forward, &backward);
}

void backpropagate(const Tensors& outputs, const Tensors& grads) {
  Tensors roots;
  Tensors root_grads;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!grads[i].defined() || !outputs[i].requires_grad()) continue;
    roots.push_back(outputs[i]);
    root_grads.push_back(grads[i]);
  }
  const SingleThreadedAutograd this_thread;
  if (!roots.empty()) torch::autograd::backward(roots, root_grads);
}

bool visit_graph(const Tensors& outputs, uint64_t first_node,
                 const std::function<void(torch::autograd::Node&)>& visit) {
  std::vector<torch::autograd::Node*> open;
  std::unordered_set<torch::autograd::Node*> seen;
  bool goes_on = false;
  const auto reach = [&](torch::autograd::Node* node) {
    if (node == nullptr) return;
    if (node->sequence_nr() < first_node) {
      goes_on = true;
    } else if (seen.insert(node).second) {
      open.push_back(node);
    }
  };
  for (const Tensor& output : outputs) reach(output.grad_fn().get());
  while (!open.empty()) {
    torch::autograd::Node* node = open.back();
    open.pop_back();
    visit(*node);
    for (const torch::autograd::Edge& edge : node->next_edges()) reach(edge.function.get());
  }
  return goes_on;
}

void free_storage(const Tensor& tensor) { tensor.storage().set_data_ptr_noswap({nullptr, tensor.device()}); }

void allocate_storage(const Tensor& tensor) {
  const at::Storage& storage = tensor.storage();
  const c10::DeviceGuard guard(tensor.device());
  storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
}

bool is_freed(const Tensor& tensor) {
  return tensor.has_storage() && !tensor.is_meta() && tensor.numel() > 0 && tensor.storage().data() == nullptr;
}

bool& is_inside_region() {
  thread_local bool is_inside = false;
  return is_inside;
}

Tensors differentiable(const Tensors& inputs, const std::function<Forward()>& forward, Backward backward,
                       std::source_location caller) {
  if (is_inside_region())
    throw Error(
        "a compiled function cannot call a layer or Weight::tensor(). Call that outside, and pass the result in.");
  return record_derivative(inputs, forward,
                           [caller, backward = std::move(backward)](const Tensors& grads, const Tensors& saved) {
                             RECORD_USER_SCOPE(node_name(caller.function_name()));
                             return backward(grads, saved);
                           });
}

Tensors on_backward(const Tensors& inputs, std::function<void()> hook) {
  return differentiable(
      inputs, [&] { return Forward{inputs}; },
      [hook = std::move(hook)](const Tensors& grads, const Tensors& /*saved*/) {
        hook();
        return grads;
      });
}

}  // namespace rhea
