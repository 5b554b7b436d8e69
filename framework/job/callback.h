#pragma once

#include "rhea/framework/metrics/step_metrics.h"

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

}  // namespace rhea
