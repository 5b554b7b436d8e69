#pragma once

#include "rhea/framework/checkpoint/state.h"
#include "rhea/framework/metrics/step_metrics.h"
#include "rhea/framework/nn/model.h"

namespace rhea {

class Trainer;

class Callback {
 public:
  virtual ~Callback() = default;

  /// A step has been queued. Work queued now sees its weights.
  virtual void after_step(Trainer& /*trainer*/) {}

  /// A logged step's metrics have reached the host, usually while the next step runs.
  virtual void on_metrics(const StepMetrics& /*metrics*/) {}

  /// The run is about to end with an error.
  virtual void on_failure() {}
};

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
