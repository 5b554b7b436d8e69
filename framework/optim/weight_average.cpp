#include "rhea/framework/optim/weight_average.h"

#include <ATen/ATen.h>

#include "rhea/framework/runtime/step_graph.h"

namespace rhea {

WeightAverage::WeightAverage(const Parameters& parameters, AverageOptions options) : options_(std::move(options)) {
  for (Parameter* parameter : options_.horizon ? parameters : Parameters()) {
    if (std::ranges::count(options_.excluded_roles, parameter->role) > 0) continue;
    parameters_.push_back(parameter);
    averages_.emplace(parameter->name, ShardedTensor(parameter->new_state(parameter->layout().box().sizes, at::kFloat),
                                                     parameter->layout()));
  }
  if (options_.horizon && parameters_.empty()) throw InputError("optimizer.ema.exclude leaves no parameter to average");
  if (options_.horizon) updates_ = parameters_[0]->master.local().new_zeros({1}, at::kInt);
}

void WeightAverage::update(const Tensor& control_fields) const {
  using kernels::UpdateControl;
  const DeviceStruct<UpdateControl> control(control_fields);
  const Tensor is_time = control[&UpdateControl::step] >= options_.start_step;
  updates_.mul_(is_time);  // A resumed run may have put the start off.
  const Tensor has_started = updates_[0] > 0;
  const Tensor is_due = is_time & (control[&UpdateControl::skip] == 0);
  const Tensor pull =
      at::where(has_started, 1 / options_.horizon.value_or(1), 1.0).to(at::kFloat) * is_due;  // First a copy.
  for (const Parameter* p : parameters_) averages_.at(p->name).local().lerp_(p->master.compact().float32(), pull);
  updates_.add_(is_due);
}

void WeightAverage::blend_into(const Parameter& parameter, const Tensor& shard) const {
  if (covers(parameter))
    shard.lerp_(averages_.at(parameter.name).local(), (updates_[0] > 0).to(at::kFloat) * options_.share);
}

std::map<std::string, ShardedTensor> WeightAverage::state() const {
  std::map<std::string, ShardedTensor> all;
  for (const auto& [name, average] : averages_) all.emplace("weights/" + name, average);
  if (options_.horizon) all.emplace("updates", ShardedTensor::replicated(updates_));
  return all;
}

}  // namespace rhea
