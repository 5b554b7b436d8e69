#include "rhea/framework/optim/group.h"

#include <ATen/ATen.h>

#include "rhea/framework/optim/matrix_updater.h"
#include "rhea/framework/runtime/device_struct.h"

namespace rhea {
namespace {

using Control = DeviceStruct<kernels::UpdateControl>;

/// Queues a copy into fp32 memory, which it makes the first time.
void upload(Tensor& memory, std::span<const std::byte> bytes, at::Device device) {
  const int64_t floats = ceil_div(std::ssize(bytes), 4);
  const Tensor host = at::zeros({floats}, at::dtype(at::kFloat).pinned_memory(device.is_cuda()));
  std::memcpy(host.data_ptr(), bytes.data(), bytes.size());
  if (!memory.defined()) memory = at::empty({floats}, device);
  memory.copy_(host, /*non_blocking=*/true);
}

}  // namespace

ParameterGroup::ParameterGroup(const Parameters& members, GroupOptions options, const ParallelDims& dims,
                               const Transfer& transfer)
    : options_(std::move(options)), own_control_(Control(members.at(0)->master.local().device()).tensor()) {
  Control(own_control_).set({.grad_factor = 1, .lr_factor = 1, .decay_factor = 1});
  try {
    form_cohorts(members, transfer);
    follow_ramps(1);
    updater_ = dynamic_cast<ElementwiseRule*>(options_.rule.get()) != nullptr
                   ? make_elementwise_updater(cohorts_, options_.name)
                   : make_matrix_updater(cohorts_, *members[0], dims);
  } catch (const InputError& error) {
    throw InputError(options_.label, " (", options_.name, "): ", error.what());
  }
  if (std::ranges::any_of(cohorts_, &Cohort::is_on_ball)) hyperball_.emplace(cohorts_, dims.world);
}

void ParameterGroup::form_cohorts(const Parameters& members, const Transfer& transfer) {
  std::map<std::pair<bool, TransferFactors>, Parameters> alike;
  for (Parameter* parameter : members) {
    const bool on_ball = options_.hyperball && (parameter->role == Role::kMatrix || parameter->role == Role::kExpert);
    alike[{on_ball, transfer.factors(*parameter, *options_.rule, on_ball)}].push_back(parameter);
  }
  for (const auto& [key, parameters] : alike) {
    const auto& [on_ball, factors] = key;
    StepOptions step = options_.step;
    step.lr *= factors.lr;
    step.weight_decay *= on_ball ? 0 : factors.weight_decay;
    cohorts_.push_back({.parameters = parameters,
                        .step = step,
                        .eps_factor = factors.eps,
                        .rule = options_.rule_at(1, factors.eps),
                        .is_on_ball = on_ball});
  }
}

void ParameterGroup::follow_ramps(int64_t step) {
  std::vector<double> values;
  values.reserve(options_.ramps.size());
  for (const Schema::RampedOption& option : options_.ramps) values.push_back(option.ramp.at(step));
  if (values == std::exchange(ramp_values_, values)) return;
  for (Cohort& cohort : cohorts_) {
    if (dynamic_cast<ElementwiseRule*>(cohort.rule.get()) != nullptr) {
      const std::shared_ptr<Rule> now = options_.rule_at(step, cohort.eps_factor);  // It may derive other numbers.
      upload(cohort.ramped, dynamic_cast<ElementwiseRule&>(*now).traits().options, own_control_.device());
      continue;
    }
    std::vector<float> floats(values.size());
    for (size_t i = 0; i < values.size(); ++i)
      floats[i] = static_cast<float>(values[i] * (options_.ramps[i].name == "eps" ? cohort.eps_factor : 1));
    upload(cohort.ramped, std::as_bytes(std::span(floats)), own_control_.device());
  }
}

void ParameterGroup::start(bool has_loaded_state) {
  updater_->start(own_control_, has_loaded_state);
  if (hyperball_ && !has_loaded_state) hyperball_->start();
}

void ParameterGroup::before_step(int64_t step) {
  follow_ramps(step);
  if (!options_.schedule) return;
  const ScheduleFactors factors = options_.schedule->at(step, /*training_steps=*/0);
  Control(own_control_)
      .set({.grad_factor = 1,
            .lr_factor = static_cast<float>(factors.lr),
            .decay_factor = static_cast<float>(factors.weight_decay)});
}

void ParameterGroup::step(const Tensor& of_run) {
  using kernels::UpdateControl;
  const Control control(options_.schedule ? of_run.clone() : of_run);
  if (options_.schedule) {
    for (const auto factor : {&UpdateControl::lr_factor, &UpdateControl::decay_factor})
      control.set(factor, Control(own_control_)[factor]);
  }
  if (hyperball_) hyperball_->before_rule();
  updater_->step(control.tensor());
  if (hyperball_) hyperball_->after_rule(control.tensor());
}

void ParameterGroup::rehearse() {
  if (hyperball_) hyperball_->before_rule();
  updater_->rehearse(own_control_);
  for (Cohort& cohort : cohorts_) cohort.updates.clear();
}

std::vector<StateTensor> ParameterGroup::state() const {
  std::vector<StateTensor> all = updater_->state();
  if (hyperball_) hyperball_->list_state(all);
  for (StateTensor& state : all) state.rule = options_.name;
  return all;
}

Strings ParameterGroup::exceptions() const {
  Strings lines;
  for (const Cohort& cohort : cohorts_) {
    const StepOptions& step = cohort.step;
    if (!cohort.is_on_ball && step.lr == options_.step.lr && step.weight_decay == options_.step.weight_decay &&
        cohort.eps_factor == 1)
      continue;
    lines.push_back(str("  ", cohort.is_on_ball ? "Hyperball, " : "", "lr ", step.lr, ", weight decay ",
                        step.weight_decay, cohort.eps_factor != 1 ? str(", eps x ", cohort.eps_factor) : "", ": ",
                        summarise_names(names_of(cohort.parameters))));
  }
  return lines;
}

}  // namespace rhea
