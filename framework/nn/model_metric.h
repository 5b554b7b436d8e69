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

}  // namespace rhea
