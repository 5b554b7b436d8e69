#include "rhea/framework/optim/optimizer.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/activity.h"
#include "rhea/framework/optim/matrix_updater.h"

namespace rhea {

using kernels::UpdateControl;

Optimizer::Optimizer(Parameters parameters, const OptimizerOptions& options, const ParallelDims& dims)
    : parameters_(std::move(parameters)) {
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
    const bool elementwise = dynamic_cast<ElementwiseRule*>(group.rule.get()) != nullptr;
    updaters_.emplace_back(
        group.name, elementwise ? make_elementwise_updater(members, group) : make_matrix_updater(members, group, dims));
    grouping_.push_back(
        str(group.name, " (", group.label, "; lr ", group.step.lr, ", weight decay ", group.step.weight_decay,
            "): ", members.size() == parameters_.size() ? "all parameters" : summarise_names(names_of(members)), " (",
            members.size(), members.size() == 1 ? " tensor)" : " tensors)"));
  }
}

void Optimizer::step(const DeviceStruct<UpdateControl>& control) {
  const at::NoGradGuard no_grad;
  for (const auto& [name, updater] : updaters_) {
    const Activity activity("the optimizer " + name);
    updater->step(control.tensor());
  }
  if (control.tensor().is_cuda()) return;  // There the kernels have written the compute copies.
  for (const Parameter* parameter : parameters_) parameter->refresh();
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

void Optimizer::rehearse() {
  for (const auto& entry : updaters_) entry.second->rehearse();
}

std::vector<StateTensor> Optimizer::state() const {
  std::vector<StateTensor> all;
  for (const auto& [rule, updater] : updaters_) {
    for (StateTensor& state : updater->state()) all.emplace_back(std::move(state)).rule = rule;
  }
  return all;
}

}  // namespace rhea
