#pragma once

#include "rhea/framework/optim/transfer.h"
#include "rhea/framework/optim/updater.h"
#include "rhea/framework/optim/weight_average.h"
#include "rhea/framework/runtime/step_graph.h"

namespace rhea {

/// For a program that steps an optimizer by itself: the fields of kernels::UpdateControl, as tensors of one element.
struct StepControl {
  Tensor grad_factor;  ///< Unscaling and clipping together.
  Tensor skip;         ///< If not zero, no weight and no state changes.
  Tensor lr_factor, decay_factor;
  Tensor keep_updates;  ///< If not zero, each tracked parameter's `update` is written.
  Tensor step;          ///< Counted from 1. It seeds stochastic rounding, and starts the weights' average.
};

class ParameterGroup;

/// A step is before_step(), step() and after_step(). Only the second may be captured, and only ramps, a group's own
/// schedule and rules that refresh need the other two.
class Optimizer {
 public:
  /// Puts each trained parameter in exactly one group. Throws InputError if a group that the user wrote gets none.
  Optimizer(const Parameters& parameters, const OptimizerOptions& options, const ParallelDims& dims,
            const Transfer& transfer = {});

  /// Call on every rank once the weights, and perhaps the state, have been loaded. The first step does so otherwise.
  void start(bool has_loaded_state);

  /// Queues a copy to the device of all that follows the step, which counts from 1.
  void before_step(int64_t step);

  /// Updates the parameters that have a gradient, and leaves the others alone.
  void step(const DeviceStruct<kernels::UpdateControl>& control);
  void step(const StepControl& control);

  /// Lets rules refresh. It waits for the device only when one may be due.
  void after_step();
  bool refreshes() const;

  /// `constrain(skip)` then runs in each step, after all weights have moved and before they are averaged.
  void add_constraint(std::function<void(const Tensor&)> constrain) { constraints_.push_back(std::move(constrain)); }

  /// On meta tensors: takes the scratch memory, and makes the collectives, that a step would.
  void rehearse();

  std::vector<StateTensor> state() const;
  const WeightAverage& average() const { return average_; }
  std::vector<ModelMetric*> metrics() const;

  /// The parameters that validation, sampling and export see otherwise than training does.
  Parameters evaluated_parameters() const;

  /// Whether its rule, and not only the average, has other weights for it.
  bool has_weights_of_rule(const Parameter& parameter) const { return offering_.contains(&parameter); }

  /// A new tensor with the weights that those see, for any parameter.
  ShardedTensor evaluated(const Parameter& parameter) const;

  /// One line for each group, and one for each part of it that has other numbers.
  const Strings& grouping() const { return grouping_; }

 private:
  Parameters parameters_;
  std::vector<std::shared_ptr<ParameterGroup>> groups_;
  std::map<const Parameter*, const ParameterGroup*> offering_;  // Where a rule has other weights to evaluate.
  std::vector<std::function<void(const Tensor&)>> constraints_;
  WeightAverage average_;
  Strings grouping_;
  bool has_started_ = false, is_told_the_step_ = false;
};

/// While it lives, the model computes with the weights that the optimizer offers for evaluation. Training's come back
/// bit for bit: from the masters if there are 16-bit copies, and otherwise from a copy that is kept meanwhile.
class EvaluatedWeights {
 public:
  explicit EvaluatedWeights(const Optimizer& optimizer);
  ~EvaluatedWeights() { restore(); }
  EvaluatedWeights(const EvaluatedWeights&) = delete;
  EvaluatedWeights& operator=(const EvaluatedWeights&) = delete;

 private:
  void restore() const;

  std::vector<std::pair<Tensor, Tensor>> originals_;  // The memory that the model reads, and what belongs there.
};

}  // namespace rhea
