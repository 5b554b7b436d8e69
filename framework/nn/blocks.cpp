#include "rhea/framework/nn/blocks.h"

#include "rhea/framework/base/error.h"

namespace rhea {

void Residual::set_side(const std::string& name, Tensor tensor) {
  if (name.empty() || !tensor.defined())
    throw Error("a side tensor needs a name and a defined tensor, in ", Activity::current());
  sides_[name] = std::move(tensor);
}

Tensor Residual::side(const std::string& name) const {
  if (const auto found = sides_.find(name); found != sides_.end()) return found->second;
  Strings names;
  for (const auto& entry : sides_) names.push_back(quote(entry.first));
  throw Error("there is no side tensor ", quote(name), " in ", Activity::current(), ". ",
              names.empty() ? "There is none at all: `x = Residual(y)` drops them, and `x = y` keeps them."
                            : str("There are ", join(names), "."));
}

Tensor Residual::take_side(const std::string& name) {
  Tensor tensor = side(name);
  sides_.erase(name);
  return tensor;
}

Boundary boundary_of(Residual x) {
  Boundary boundary = x.sides();
  boundary[kStream] = x.value();
  return boundary;
}

Residual residual_of(Boundary boundary) {
  Tensors stream{boundary.at(kStream)};
  boundary.erase(kStream);
  return {std::move(stream), std::move(boundary)};
}

Strings differentiable_names(const Boundary& boundary) {
  Strings names;
  for (const auto& [name, tensor] : boundary) {
    if (name == kStream || tensor.requires_grad()) names.push_back(name);
  }
  return names;
}

Tensors tensors_of(const Boundary& boundary, const Strings& names) {
  Tensors tensors;
  for (const std::string& name : names) tensors.push_back(boundary.contains(name) ? boundary.at(name) : Tensor());
  return tensors;
}

Boundary with_tensors(Boundary boundary, const Strings& names, const Tensors& tensors) {
  for (size_t i = 0; i < names.size(); ++i) {
    if (tensors[i].defined()) boundary[names[i]] = tensors[i];
  }
  return boundary;
}

Boundary detached(Boundary boundary) {
  for (auto& [name, tensor] : boundary) tensor = tensor.detach().requires_grad_(tensor.requires_grad());
  return boundary;
}

Tensors all_tensors(const Residual& x) {
  Tensors tensors = x.terms();
  for (const auto& side : x.sides()) tensors.push_back(side.second);
  return tensors;
}

}  // namespace rhea
