#pragma once

#include <map>

#include "rhea/framework/nn/model_metric.h"
#include "rhea/framework/nn/weight.h"

namespace rhea {

/// A part of a model, which owns its weights and submodules and names them by their path.
class Module {
 public:
  explicit Module(Scope scope) : scope_(std::move(scope)) {}
  virtual ~Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  const std::string& path() const { return scope_.path; }
  const Context& context() const { return *scope_.context; }

  /// This module and all below it, parents first.
  std::vector<const Module*> modules() const;

  /// Its own and its submodules'.
  Weights weights() const;
  Parameters parameters() const;
  std::map<std::string, Tensor> buffers() const;
  std::vector<ModelMetric*> metrics() const;

  /// Of the forward and backward pass together, over all ranks, as MFU counts them. By default, the submodules' sum.
  virtual double flops_per_token(int64_t length) const;

 protected:
  template <class M, class... Args>
  M& add(std::string_view name, Args&&... args) {
    auto module = std::make_unique<M>(scope_.child(name), std::forward<Args>(args)...);
    return static_cast<M&>(*children_.emplace_back(std::move(module)));
  }

  /// The specs' names are relative to this module.
  Weight& add_weight(std::vector<ParameterSpec> specs);

  /// State that checkpoints keep and optimizers leave alone. It must be the same on all ranks, and change only in
  /// place.
  Tensor add_buffer(std::string_view name, Tensor value);

  /// Both are for the constructor. `name` is the key in the log, and modules that use one name share it; a name that
  /// holds path() is a module's own.
  const ModelMetric& add_metric(std::string name, ModelMetric::Reduction reduction);
  NamedLoss add_loss(std::string name, double coefficient);

  const Mesh& tp() const { return context().dims.tp; }

 private:
  Scope scope_;
  std::vector<std::unique_ptr<Weight>> weights_;
  std::map<std::string, Tensor> buffers_;
  std::vector<std::unique_ptr<ModelMetric>> metrics_;
  std::vector<std::unique_ptr<Module>> children_;
};

/// The modules of one type in a model, parents first.
template <class M>
std::vector<const M*> modules_of(const Module& model) {
  std::vector<const M*> found;
  for (const Module* module : model.modules()) {
    if (const auto* typed = dynamic_cast<const M*>(module)) found.push_back(typed);
  }
  return found;
}

/// Of its parameters and buffers.
Strings tensor_names(const Module& module);

/// Throws the InputError for a name that two of a model's tensors have.
[[noreturn]] void refuse_twin_name(const std::string& name);

}  // namespace rhea
