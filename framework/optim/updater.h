#pragma once

#include "rhea/framework/nn/model_metric.h"
#include "rhea/framework/optim/cohort.h"

namespace rhea {

struct StateTensor {
  std::string name;  ///< "<parameter>/<state>".
  ShardedTensor value;
  std::string rule;  ///< The name of the optimizer that keeps it.
};

/// Applies one group's rule to its cohorts. All state exists from construction, whether or not a parameter ever gets a
/// gradient. Each `control` is a kernels::UpdateControl on the device.
class Updater {
 public:
  virtual ~Updater() = default;

  /// Before the first step. Unless the state has been loaded, it gets its first values, which may depend on the
  /// weights.
  virtual void start(const Tensor& /*control*/, bool /*has_loaded_state*/) {}

  /// Leaves parameters without a gradient alone.
  virtual void step(const Tensor& control) = 0;

  /// After each step, outside the graph.
  virtual void refresh(const Tensor& /*control*/) {}
  virtual bool refreshes() const { return false; }

  /// On meta tensors: takes the scratch memory, and makes the collectives, that a step would.
  virtual void rehearse(const Tensor& /*control*/) {}

  virtual std::vector<StateTensor> state() const = 0;
  virtual std::vector<ModelMetric*> metrics() { return {}; }

  /// The parameters for which the rule has other weights to evaluate. evaluate() writes this rank's shard of one.
  virtual Parameters offered() const = 0;
  virtual void evaluate(const Parameter& parameter, const Tensor& shard, const Tensor& control) const = 0;
};

std::unique_ptr<Updater> make_elementwise_updater(const Cohorts& cohorts, const std::string& rule_name);

/// How many updates each of some parameters has had. A skipped step is none, nor is one that gave it no gradient.
class UpdateCounts {
 public:
  explicit UpdateCounts(Parameters parameters);

  void count(const Tensor& control) const;

  /// int32 [parameters].
  const Tensor& tensor() const { return counts_; }
  StateTensor state(int64_t parameter) const;

 private:
  Parameters parameters_;
  Tensor counts_;
};

}  // namespace rhea
