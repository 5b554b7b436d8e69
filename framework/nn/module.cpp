#include "rhea/framework/nn/module.h"

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/matmul/lora.h"

namespace rhea {

std::vector<const Module*> Module::modules() const {
  std::vector<const Module*> all{this};
  for (const auto& child : children_) std::ranges::copy(child->modules(), std::back_inserter(all));
  return all;
}

Weights Module::weights() const {
  Weights all;
  for (const Module* module : modules()) {
    for (const auto& weight : module->weights_) {
      all.push_back(weight.get());
      if (Adapter* adapter = weight->adapter()) std::ranges::copy(adapter->weights(), std::back_inserter(all));
    }
  }
  return all;
}

Parameters Module::parameters() const {
  Parameters all;
  for (Weight* weight : weights()) {
    for (Parameter& parameter : weight->parameters()) all.push_back(&parameter);
  }
  return all;
}

std::map<std::string, Tensor> Module::buffers() const {
  std::map<std::string, Tensor> all;
  for (const Module* module : modules()) {
    for (const auto& buffer : module->buffers_) {
      if (!all.insert(buffer).second) refuse_twin_name(buffer.first);
    }
  }
  return all;
}

std::vector<ModelMetric*> Module::metrics() const {
  std::vector<ModelMetric*> all;
  for (const Module* module : modules()) {
    for (const auto& metric : module->metrics_) all.push_back(metric.get());
  }
  return all;
}

double Module::flops_per_token(int64_t length) const {
  double flops = 0;
  for (const auto& child : children_) flops += child->flops_per_token(length);
  return flops;
}

Weight& Module::add_weight(std::vector<ParameterSpec> specs) {
  for (ParameterSpec& spec : specs) spec.name = scope_.path_of(spec.name);
  return *weights_.emplace_back(std::make_unique<Weight>(context(), specs));
}

Tensor Module::add_buffer(std::string_view name, Tensor value) {
  const auto [entry, is_new] = buffers_.emplace(scope_.path_of(name), std::move(value));
  if (!is_new) refuse_twin_name(entry->first);
  return entry->second;
}

const ModelMetric& Module::add_metric(std::string name, ModelMetric::Reduction reduction) {
  if (PassState::current().block_runner != nullptr)
    throw InputError("the metric or loss ", quote(name),
                     " must be added in a constructor, so that all ranks know of it");
  return *metrics_.emplace_back(std::make_unique<ModelMetric>(std::move(name), reduction));
}

NamedLoss Module::add_loss(std::string name, double coefficient) {
  return {context(), add_metric(std::move(name), ModelMetric::Reduction::kSum), coefficient};
}

Strings tensor_names(const Module& module) {
  Strings names = names_of(module.parameters());
  for (const auto& buffer : module.buffers()) names.push_back(buffer.first);
  return names;
}

void refuse_twin_name(const std::string& name) {
  throw InputError("the model uses the name ", name, " twice, so a checkpoint could keep only one of the two tensors. ",
                   "A fused Linear's projections are named beside it, so those of two in one module must differ.");
}

}  // namespace rhea
