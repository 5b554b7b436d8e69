#include "rhea/framework/nn/residual.h"

#include "rhea/framework/base/activity.h"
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

}  // namespace rhea
