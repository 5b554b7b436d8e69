#pragma once

#include <map>

#include "rhea/framework/nn/module.h"

namespace rhea {

/// Named tensors that are saved and loaded in place. A name begins with its part: one of the prefixes below.
using State = std::map<std::string, ShardedTensor>;

inline const std::string kModelPrefix = "model/", kOptimizerPrefix = "optimizer/", kScalerPrefix = "grad_scaler/";

/// The weights' moving average, and the state of plugins' callbacks.
inline const std::string kAveragePrefix = "average/", kCallbackPrefix = "callbacks/";

/// For the parameters that have them, the weights to sample from and to export. A resumed run does not read them.
inline const std::string kEvaluatedPrefix = "evaluated/";

/// Adds tensors that are the same on every rank.
inline void add_replicated(State& state, const std::string& prefix, const std::map<std::string, Tensor>& tensors) {
  for (const auto& [name, tensor] : tensors) state.insert_or_assign(prefix + name, ShardedTensor::replicated(tensor));
}

/// The masters of either LoRA's adapters or the other parameters, and the buffers. In a pipeline, a buffer is that of
/// the rank which runs its module.
inline State state_of(const Module& model, bool adapters) {
  State state;
  for (const Parameter* parameter : model.parameters()) {
    if (parameter->is_adapter == adapters) state.emplace(kModelPrefix + parameter->name, parameter->master);
  }
  for (const auto& [name, buffer] : model.buffers()) {
    const Layout layout(buffer.sizes().vec(), {}, model.context().placement_of(name));
    state.emplace(kModelPrefix + name, ShardedTensor(layout.box().of(buffer), layout));
  }
  return state;
}

}  // namespace rhea
