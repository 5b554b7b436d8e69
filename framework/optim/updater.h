#pragma once

#include <deque>

#include "rhea/framework/nn/model_metric.h"
#include "rhea/framework/nn/parameter.h"
#include "rhea/framework/optim/options.h"

namespace rhea {

/// The parameters of a group that get the same numbers. A group has several cohorts only under muP or Hyperball.
struct Cohort {
  Parameters parameters;
  StepOptions step;
  double eps_factor = 1;
  std::shared_ptr<Rule> rule;

  /// If the group has ramps, what this step reads from the device: a float for each, or an elementwise rule's struct.
  Tensor ramped;

  /// Under Hyperball the rule moves no weight. It leaves -lr * U in these, which exist only during the step.
  bool is_on_ball = false;
  std::map<const Parameter*, Tensor> updates;

  /// Where an update goes, from element `offset` of the parameter's shard on.
  kernels::UpdateTarget target(const Parameter& parameter, int64_t offset = 0) const;
  kernels::UpdateArgs args(const Tensor& control) const;

  /// Zeros for a state that is kept for each weight of `parameter`. 8-bit ones are `runs` runs, such as matrices.
  kernels::CompactTensor new_state(const Parameter& parameter, const Shape& shape, int64_t runs) const;
};

using Cohorts = std::deque<Cohort>;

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

  /// Whether a state for each weight gets its first values from the weights, as far as can be seen.
  virtual bool starts_from_weights(const Tensor& control) const = 0;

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
