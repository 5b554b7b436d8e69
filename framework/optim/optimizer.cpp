#include "rhea/framework/optim/optimizer.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/activity.h"
#include "rhea/framework/optim/group.h"

namespace rhea {

using kernels::UpdateControl;

Optimizer::Optimizer(Parameters parameters, const OptimizerOptions& options, const ParallelDims& dims,
                     const Transfer& transfer)
    : parameters_(std::move(parameters)), average_(parameters_, options.ema) {
  Parameters left = parameters_;
  for (const GroupOptions& group : options.groups) {
    if (group.pattern) group.pattern->require_a_match(names_of(parameters_));
    const auto others =
        std::ranges::stable_partition(left, [&](const Parameter* p) { return group.selects(p->name, p->role); });
    const Parameters members(left.begin(), others.begin());
    left.erase(left.begin(), others.begin());
    if (members.empty()) {
      if (group.must_be_used)
        throw InputError(group.label,
                         " gets no parameter: none has its roles and pattern, or earlier groups take them all");
      continue;
    }
    const ParameterGroup& made =
        *groups_.emplace_back(std::make_shared<ParameterGroup>(members, group, dims, transfer));
    for (const Parameter* parameter : made.updater().offered()) offering_[parameter] = &made;
    grouping_.push_back(
        str(group.name, " (", group.label, "; lr ", group.step.lr, ", weight decay ", group.step.weight_decay,
            "): ", members.size() == parameters_.size() ? "all parameters" : summarise_names(names_of(members)), " (",
            members.size(), members.size() == 1 ? " tensor)" : " tensors)"));
    std::ranges::copy(made.exceptions(), std::back_inserter(grouping_));
  }
}

void Optimizer::start(bool has_loaded_state) {
  const at::NoGradGuard no_grad;
  has_started_ = true;
  for (const auto& group : groups_) group->start(has_loaded_state);
}

void Optimizer::before_step(int64_t step) {
  if (!has_started_) start(/*has_loaded_state=*/false);
  is_told_the_step_ = true;
  for (const auto& group : groups_) group->before_step(step);
}

void Optimizer::step(const DeviceStruct<UpdateControl>& control) {
  if (!has_started_) start(/*has_loaded_state=*/false);
  const at::NoGradGuard no_grad;
  for (const auto& group : groups_) {
    if (group->needs_the_host() && !is_told_the_step_) {
      throw Error(group->options().label,
                  " has a ramp, a schedule or a refresh, so a program that steps the optimizer ",
                  "itself must call before_step() and after_step()");
    }
    const Activity activity("the optimizer " + group->options().name);
    group->step(control.tensor());
  }
  if (!control.tensor().is_cuda()) {  // There the kernels have written the compute copies.
    for (const Parameter* parameter : parameters_) parameter->refresh();
  }
  for (const auto& constrain : constraints_) constrain(control[&UpdateControl::skip]);
  average_.update(control.tensor());
}

void Optimizer::step(const StepControl& control) {
  const DeviceStruct<UpdateControl> fields(control.skip.device());
  fields.set(&UpdateControl::grad_factor, control.grad_factor);
  fields.set(&UpdateControl::skip, control.skip);
  fields.set(&UpdateControl::lr_factor, control.lr_factor);
  fields.set(&UpdateControl::decay_factor, control.decay_factor);
  fields.set(&UpdateControl::keep_update, control.keep_updates);
  fields.set(&UpdateControl::step, control.step);
  step(fields);
}

void Optimizer::after_step() {
  const at::NoGradGuard no_grad;
  for (const auto& group : groups_) group->after_step();
}

bool Optimizer::refreshes() const {
  return std::ranges::any_of(groups_, [](const auto& group) { return group->updater().refreshes(); });
}

void Optimizer::rehearse() {
  const at::NoGradGuard no_grad;
  for (const auto& group : groups_) group->rehearse();
}

std::vector<StateTensor> Optimizer::state() const {
  std::vector<StateTensor> all;
  for (const auto& group : groups_) std::ranges::move(group->state(), std::back_inserter(all));
  return all;
}

std::vector<ModelMetric*> Optimizer::metrics() const {
  std::vector<ModelMetric*> all;
  for (const auto& group : groups_) std::ranges::copy(group->updater().metrics(), std::back_inserter(all));
  return all;
}

Parameters Optimizer::evaluated_parameters() const {
  Parameters found = parameters_;
  std::erase_if(found, [&](const Parameter* p) { return !offering_.contains(p) && !average_.covers(*p); });
  return found;
}

ShardedTensor Optimizer::evaluated(const Parameter& parameter) const {
  const at::NoGradGuard no_grad;
  const Tensor shard = parameter.master.local().clone();
  if (const auto found = offering_.find(&parameter); found != offering_.end())
    found->second->evaluate(parameter, shard);
  average_.blend_into(parameter, shard);
  return {shard, parameter.layout()};
}

}  // namespace rhea
