#pragma once

#include <torch/nn/module.h>

#include "rhea/framework/nn/module.h"

namespace rhea {

/// What TorchModule does for any type.
class AdoptedModule : public Module {
 protected:
  AdoptedModule(const Scope& scope, const std::function<std::shared_ptr<torch::nn::Module>()>& make);

  /// Checks that the weights are gathered, and sets the module to training or evaluation.
  torch::nn::Module& ready() const;

 private:
  std::shared_ptr<torch::nn::Module> module_;
};

/// A plain torch::nn module, such as TorchModule<torch::nn::LayerNorm>, as part of a rhea model. Its parameters become
/// weights, with its own initial values. TP does not cut them, so it must treat each token by itself. Its buffers are
/// saved, and must stay the same on all ranks.
template <class Holder>
class TorchModule : public AdoptedModule {
 public:
  template <class... Args>
  explicit TorchModule(const Scope& scope, const Args&... args)
      : AdoptedModule(scope, [&] { return Holder(args...).ptr(); }) {}

  template <class... Inputs>
  auto operator()(Inputs&&... inputs) {
    return dynamic_cast<typename Holder::ContainedType&>(ready()).forward(std::forward<Inputs>(inputs)...);
  }
};

}  // namespace rhea
