#include "rhea/framework/optim/optimizer.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/optim/hyperball.h"
#include "rhea/framework/optim/matrix_updater.h"

namespace rhea {

/// One of the config's groups at work: its cohorts, its rule, and what of it changes from step to step.
class ParameterGroup {
 public:
  ParameterGroup(const Parameters& members, GroupOptions options, const ParallelDims& dims, const Transfer& transfer);
  ParameterGroup(const ParameterGroup&) = delete;
  ParameterGroup& operator=(const ParameterGroup&) = delete;

  /// As in Optimizer.
  void start(bool has_loaded_state);
  void before_step(int64_t step);
  void step(const Tensor& control);
  void after_step() { updater_->refresh(own_control_); }
  void rehearse();

  /// Whether step() alone would leave something out.
  bool needs_the_host() const { return options_.schedule || !options_.ramps.empty() || updater_->refreshes(); }

  const GroupOptions& options() const { return options_; }
  Updater& updater() const { return *updater_; }
  std::vector<StateTensor> state() const;
  void evaluate(const Parameter& p, const Tensor& shard) const { updater_->evaluate(p, shard, own_control_); }

  /// For the log: a line for each cohort whose numbers are not the group's.
  Strings exceptions() const;

 private:
  void form_cohorts(const Parameters& members, const Transfer& transfer);
  void follow_ramps(int64_t step);
  void require_fine_enough_state() const;

  GroupOptions options_;
  Cohorts cohorts_;
  std::unique_ptr<Updater> updater_;
  std::optional<Hyperball> hyperball_;
  Tensor own_control_;               // The factors of its own schedule, or else ones.
  std::vector<double> ramp_values_;  // Those that the device has.
};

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
  if (own_control_.is_meta()) require_fine_enough_state();  // A plan never starts.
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

void ParameterGroup::require_fine_enough_state() const {
  if (options_.step.state != kernels::Storage::kInt8) return;
  if (updater_->offered().empty() && !updater_->starts_from_weights(own_control_)) return;
  throw InputError(options_.label, " (", options_.name,
                   "): state_dtype int8 is too coarse for a rule that keeps weights in its state. Use bfloat16.");
}

void ParameterGroup::start(bool has_loaded_state) {
  require_fine_enough_state();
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

using kernels::UpdateControl;

Optimizer::Optimizer(const Parameters& parameters, const OptimizerOptions& options, const ParallelDims& dims,
                     const Transfer& transfer)
    : parameters_(trained_of(parameters)), average_(parameters_, options.ema) {
  Parameters left = parameters;
  for (const GroupOptions& group : options.groups) {
    if (group.pattern) group.pattern->require_a_match(names_of(parameters));
    const auto others =
        std::ranges::stable_partition(left, [&](const Parameter* p) { return group.selects(p->name, p->role); });
    if (others.begin() == left.begin() && group.must_be_used)
      throw InputError(group.label,
                       " gets no parameter: none has its roles and pattern, or earlier groups take them all");
    const Parameters members = trained_of({left.begin(), others.begin()});
    left.erase(left.begin(), others.begin());
    if (members.empty()) continue;
    const ParameterGroup& made =
        *groups_.emplace_back(std::make_shared<ParameterGroup>(members, group, dims, transfer));
    for (const Parameter* parameter : made.updater().offered()) offering_[parameter] = &made;
    grouping_.push_back(
        str(group.name, " (", group.label, "; lr ", group.step.lr, ", weight decay ", group.step.weight_decay,
            "): ", members.size() == parameters.size() ? "all parameters" : summarise_names(names_of(members)), " (",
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
  if (average_.is_on()) average_.update(control.tensor());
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
  const Tensor weights = parameter.master.compact().float32();
  const Tensor shard = weights.is_same(parameter.master.local()) ? weights.clone() : weights;
  if (const auto found = offering_.find(&parameter); found != offering_.end())
    found->second->evaluate(parameter, shard);
  average_.blend_into(parameter, shard);
  return {shard, parameter.layout()};
}

EvaluatedWeights::EvaluatedWeights(const Optimizer& optimizer) {
  try {
    for (const Parameter* parameter : optimizer.evaluated_parameters()) {
      const Tensor& master = parameter->master.local();
      const Tensor evaluated = optimizer.evaluated(*parameter).local();
      originals_.emplace_back(parameter->compute.local(), parameter->has_compute_copy() ? master : master.clone());
      const OptionalTensor rests = parameter->master.compact().extra;  // Ties are settled as for such a master.
      kernels::CompactTensor{parameter->compute.local(), rests ? OptionalTensor(at::empty_like(*rests)) : rests}.store(
          evaluated);
    }
  } catch (...) {
    restore();  // The run will be saved.
    throw;
  }
}

void EvaluatedWeights::restore() const {
  for (const auto& [memory, original] : originals_) memory.copy_(original);
}

}  // namespace rhea
