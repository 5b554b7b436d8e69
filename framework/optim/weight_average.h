#pragma once

#include "rhea/framework/nn/parameter.h"
#include "rhea/framework/optim/options.h"

namespace rhea {

/// An exponential moving average (EMA) of the weights, sharded like them. It never feeds back into training.
class WeightAverage {
 public:
  WeightAverage(const Parameters& parameters, AverageOptions options);

  bool is_on() const { return options_.horizon.has_value(); }

  /// If it is on: after the weights have moved. `control` is a kernels::UpdateControl on the device.
  void update(const Tensor& control) const;

  bool covers(const Parameter& parameter) const { return averages_.contains(parameter.name); }

  /// Moves this rank's shard of a parameter's weights towards their average, if that has started.
  void blend_into(const Parameter& parameter, const Tensor& shard) const;

  std::map<std::string, ShardedTensor> state() const;

 private:
  AverageOptions options_;
  Parameters parameters_;
  std::map<std::string, ShardedTensor> averages_;
  Tensor updates_;  // int32, one element.
};

}  // namespace rhea
