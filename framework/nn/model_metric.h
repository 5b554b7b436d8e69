#pragma once

#include "rhea/framework/nn/context.h"

namespace rhea {

/// A number from inside the model that each logged step shows under its name. Module::add_metric() makes one.
class ModelMetric {
 public:
  /// Over all elements that are reported under the name in a step: by any module, micro-batch and rank.
  enum class Reduction : uint8_t { kMean, kSum, kMax, kRootMeanSquare };

  ModelMetric(std::string name, Reduction reduction) : name_(std::move(name)), reduction_(reduction) {}

  /// `values` has any shape and is on the model's device. Nothing is read on the host, and no gradient flows.
  void report(const Tensor& values) const { report(values, 1); }

  /// For values of which several ranks report a copy: each counts for its `share`.
  void report(const Tensor& values, double share) const;

  /// False where report() would do nothing: in validation, and while a block is being recomputed.
  bool is_wanted() const;

  const std::string& name() const { return name_; }
  Reduction reduction() const { return reduction_; }

  /// The step's running total and count of elements, two doubles in the MetricTable.
  const Tensor& slot() const { return slot_; }

 private:
  friend class MetricTable;

  std::string name_;
  Reduction reduction_;
  Tensor slot_;
};

/// A loss that training adds to the main one: coefficient * its mean over the step's tokens that have a label. The log
/// shows that mean without the coefficient, summed over the modules that use the name. Module::add_loss() makes one.
class NamedLoss {
 public:
  NamedLoss(const Context& context, const ModelMetric& metric, double coefficient)
      : context_(&context), metric_(&metric), coefficient_(coefficient) {}

  /// `values` are differentiable, and have one of these shapes:
  ///   [rows]        one for each row of the activations, which under TP are this rank's share of the tokens
  ///   [all tokens]  under TP, this rank's part of each token's loss, such as that of its heads; the parts are added
  ///   []            the same for every token, such as a penalty on a weight
  void add(const Tensor& values, const Batch& batch) const;

  /// False in validation and sampling, where add() does nothing.
  static bool is_wanted(const Batch& batch) { return batch.grad_scale.defined() && at::GradMode::is_enabled(); }

 private:
  friend class Head;

  /// Logs this rank's part of a sum over tokens.
  void log(const Tensor& sum) const;

  const Context* context_;
  const ModelMetric* metric_;
  double coefficient_;
};

}  // namespace rhea
