#pragma once

#include "rhea/framework/base/registry.h"
#include "rhea/framework/checkpoint/state.h"
#include "rhea/framework/job/callback.h"
#include "rhea/framework/nn/model.h"

namespace rhea {

/// A callback that a config asks for by name, under job.callbacks. Every rank has one.
class PluginCallback : public Callback {
 public:
  virtual void describe(Schema& /*s*/) {}

  /// Runs once, when the model is built. It returns the tensors that checkpoints are to keep, on the host or the
  /// model's device. A resumed run then fills them, so change them only in place.
  virtual State start(Model& /*model*/) { return {}; }
};

Registry<PluginCallback>& callback_registry();

/// A config's callbacks, in its order. Each has its name, with a number behind it if that is taken.
using PluginCallbacks = std::vector<std::pair<std::string, std::shared_ptr<PluginCallback>>>;

PluginCallbacks describe_callbacks(Schema& s);

}  // namespace rhea

#define RHEA_REGISTER_CALLBACK(name, Type) RHEA_REGISTER(::rhea::callback_registry(), name, Type)
