#include "rhea/framework/optim/updater.h"

#include <map>

#include "rhea/framework/runtime/step_graph.h"
#include "rhea/kernels/common/op.h"

namespace rhea {

kernels::UpdateTarget Cohort::target(const Parameter& parameter, int64_t offset) const {
  using kernels::address;
  const Tensor& copy = parameter.compute.local();
  const Tensor update = is_on_ball ? updates.at(&parameter) : parameter.update ? parameter.update->local() : Tensor();
  const Operand codes = copy.is_cuda() ? parameter.quantized.value_or(Operand()) : Operand();
  return {.weight = parameter.master.compact().stored(offset),
          .copy = copy.is_cuda() && parameter.has_compute_copy() ? address<uint16_t>(copy) + offset : nullptr,
          .update = update.defined() ? address<float>(update) + offset : nullptr,
          .codes = codes.values.defined() ? address<uint8_t>(codes.values) + offset : nullptr,
          .range = address<kernels::Float8Range>(codes.range)};
}

kernels::UpdateArgs Cohort::args(const Tensor& control) const {
  const auto with_copy = std::ranges::find_if(parameters, &Parameter::has_compute_copy);  // One in fp32 has none.
  return {.control = kernels::address<kernels::UpdateControl>(control),
          .lr = static_cast<float>(step.lr),
          .weight_decay = static_cast<float>(step.weight_decay),
          .cautious = step.cautious_wd,
          .on_gpu = control.is_cuda(),
          .copy_dtype = with_copy != parameters.end() ? kernels::dtype_of((*with_copy)->compute.local())
                                                      : kernels::Dtype::kFloat32,
          .state = step.state,
          .stream = control.is_cuda() ? kernels::stream_of(control) : nullptr,
          .only_records = is_on_ball,
          .options = kernels::address(ramped)};
}

// The scales stay on the device, since two bytes at a time would use the link to the host badly.
kernels::CompactTensor Cohort::new_state(const Parameter& parameter, const Shape& shape, int64_t runs) const {
  using enum kernels::Storage;
  if (step.state != kInt8) return {parameter.new_state(shape, step.state == kFloat32 ? at::kFloat : at::kBFloat16)};
  const int64_t blocks = ceil_div(c10::multiply_integers(shape) / std::max<int64_t>(runs, 1), kernels::kScaleBlock);
  return {parameter.new_state(shape, at::kChar), parameter.compute.local().new_zeros({runs, blocks}, at::kBFloat16)};
}

namespace {

using kernels::address;

Parameters parameters_of(const Cohorts& cohorts) {
  Parameters all;
  for (const Cohort& cohort : cohorts) all.insert(all.end(), cohort.parameters.begin(), cohort.parameters.end());
  return all;
}

const ElementwiseRule& elementwise_rule(const Cohort& cohort) {
  return dynamic_cast<const ElementwiseRule&>(*cohort.rule);
}

class ElementwiseUpdater final : public Updater {
 public:
  ElementwiseUpdater(const Cohorts& cohorts, std::string rule_name)
      : cohorts_(cohorts), rule_name_(std::move(rule_name)), counts_(parameters_of(cohorts)) {
    for (const Cohort& cohort : cohorts) {
      const ElementwiseRule& rule = elementwise_rule(cohort);
      for (const Parameter* parameter : cohort.parameters) {
        const at::TensorOptions doubles = parameter->compute.local().options().dtype(at::kDouble);
        Kept& kept = kept_.emplace(parameter, Kept{&cohort, std::ssize(kept_)}).first->second;
        for (int s = 0; s < rule.state_count(); ++s) {
          const auto [data, scales] = cohort.new_state(*parameter, parameter->layout().box().sizes, /*runs=*/1);
          kept.states.emplace_back(data, parameter->layout(), scales);
        }
        if (const int count = rule.traits().scalar_count; count > 0)
          kept.scalars = ShardedTensor::zeros({{count}, {}, parameter->layout().placement()}, doubles);
      }
    }
  }

  void step(const Tensor& control) override {
    counts_.count(control);
    for (const Cohort& cohort : cohorts_) {
      std::map<at::ScalarType, std::vector<kernels::UpdateSlot>> by_gradient_dtype;
      for (const Parameter* p : cohort.parameters) {
        if (p->has_grad) by_gradient_dtype[p->grad.local().scalar_type()].push_back(slot(*p, cohort.target(*p)));
      }
      kernels::UpdateArgs args = cohort.args(control);
      for (const auto& [dtype, slots] : by_gradient_dtype) {
        args.bf16_grads = dtype == at::kBFloat16;
        if (!elementwise_rule(cohort).update(slots, args))
          throw InputError("the optimizer ", rule_name_, " was compiled without CUDA");
      }
    }
  }

  std::vector<StateTensor> state() const override {
    std::vector<StateTensor> all;
    for (const Parameter* parameter : parameters_of(cohorts_)) {
      const Kept& kept = kept_.at(parameter);
      all.push_back(counts_.state(kept.number));
      for (size_t s = 0; s < kept.states.size(); ++s)
        all.push_back({str(parameter->name, "/state", s), kept.states[s]});
      if (kept.scalars) all.push_back({parameter->name + "/scalars", *kept.scalars});
    }
    return all;
  }

  bool starts_from_weights(const Tensor& /*control*/) const override {
    return elementwise_rule(cohorts_[0]).traits().starts_from_weights;
  }

  Parameters offered() const override {
    return elementwise_rule(cohorts_[0]).traits().offers_weights ? parameters_of(cohorts_) : Parameters();
  }

  void evaluate(const Parameter& parameter, const Tensor& shard, const Tensor& control) const override {
    const Cohort& cohort = *kept_.at(&parameter).cohort;
    const kernels::UpdateSlot one =
        slot(parameter, {.weight = parameter.master.compact().stored(), .update = address<float>(shard)});
    elementwise_rule(cohort).evaluate({&one, 1}, cohort.args(control));
  }

 private:
  struct Kept {
    const Cohort* cohort;
    int64_t number;  // In counts_.
    std::vector<ShardedTensor> states;
    std::optional<ShardedTensor> scalars;
  };

  kernels::UpdateSlot slot(const Parameter& parameter, const kernels::UpdateTarget& target) const {
    const Kept& kept = kept_.at(&parameter);
    kernels::UpdateSlot slot{.target = target,
                             .grad = address(parameter.grad.local()),
                             .step = address<int32_t>(counts_.tensor()) + kept.number,
                             .size = parameter.master.local().numel(),
                             .scalars = kept.scalars ? address<double>(kept.scalars->local()) : nullptr};
    for (size_t s = 0; s < kept.states.size(); ++s) {
      slot.state[s] = address(kept.states[s].local());
      slot.scales[s] = address(kept.states[s].compact().extra);
    }
    return slot;
  }

  const Cohorts& cohorts_;
  std::string rule_name_;
  UpdateCounts counts_;
  std::map<const Parameter*, Kept> kept_;
};

}  // namespace

std::unique_ptr<Updater> make_elementwise_updater(const Cohorts& cohorts, const std::string& rule_name) {
  return std::make_unique<ElementwiseUpdater>(cohorts, rule_name);
}

UpdateCounts::UpdateCounts(Parameters parameters)
    : parameters_(std::move(parameters)),
      counts_(parameters_.at(0)->master.local().new_zeros({std::ssize(parameters_)}, at::kInt)) {}

void UpdateCounts::count(const Tensor& control) const {
  using kernels::UpdateControl;
  const Tensor applied = (DeviceStruct<UpdateControl>(control)[&UpdateControl::skip] == 0).to(at::kInt);
  for (int64_t i = 0, run = 0; i <= std::ssize(parameters_); ++i) {
    if (i < std::ssize(parameters_) && parameters_[i]->has_grad) continue;
    counts_.slice(0, run, i) += applied;  // One launch for each run of parameters with a gradient.
    run = i + 1;
  }
}

StateTensor UpdateCounts::state(int64_t parameter) const {
  const Layout one({1}, {}, parameters_[parameter]->layout().placement());
  return {parameters_[parameter]->name + "/step", {counts_.narrow(0, parameter, one.box().numel()), one}};
}

}  // namespace rhea
