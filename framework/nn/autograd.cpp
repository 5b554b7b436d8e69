#include "rhea/framework/nn/autograd.h"

#include <ATen/record_function.h>

#include "rhea/framework/compile/compile.h"

namespace rhea {
namespace {

/// From "at::Tensor rhea::Linear::local(const rhea::Activation&)" to "Linear::local backward".
std::string node_name(std::string_view signature) {
  const size_t bracket = signature.find('(');
  std::string_view name =
      signature.substr(0, signature.substr(0, bracket).ends_with("operator") ? bracket + 2 : bracket);
  name = name.substr(name.rfind(' ') + 1);
  return str(name.substr(name.starts_with("rhea::") ? 6 : 0), " backward");
}

}  // namespace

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
