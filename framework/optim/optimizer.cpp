#include "rhea/framework/optim/optimizer.h"

#include "rhea/kernels/common/op.h"

namespace rhea {

using kernels::address;

Optimizer::Optimizer(Parameters parameters, OptimizerOptions options)
    : parameters_(std::move(parameters)),
      options_(std::move(options)),
      rule_(dynamic_cast<ElementwiseRule&>(*options_.rule)) {
  const at::TensorOptions fp32 = parameters_.at(0)->master.local().options();
  steps_ = at::zeros({std::ssize(parameters_)}, fp32.dtype(at::kInt));
  for (const Parameter* parameter : parameters_) {
    auto& states = states_.emplace_back();
    for (int s = 0; s < rule_.state_count(); ++s) states.push_back(ShardedTensor::zeros(parameter->layout(), fp32));
  }
}

void Optimizer::step(const StepControl& control) {
  const bool on_gpu = steps_.is_cuda();
  const Tensor packed =
      at::cat({control.grad_factor, control.skip.to(at::kFloat), control.lr_factor, control.decay_factor});
  const Tensor applied = (control.skip == 0).to(at::kInt);
  std::vector<kernels::UpdateSlot> slots;
  for (int64_t i = 0, run = 0; i <= std::ssize(parameters_); ++i) {
    if (i == std::ssize(parameters_) || !parameters_[i]->has_grad) {
      steps_.slice(0, run, i) += applied;  // One launch for each run of parameters with a gradient.
      run = i + 1;
      continue;
    }
    const Parameter& parameter = *parameters_[i];
    kernels::UpdateSlot slot{
        .weight = address<float>(parameter.master.local()),
        .grad = address<float>(parameter.grad.local()),
        .copy = on_gpu && parameter.has_compute_copy() ? address(parameter.compute.local()) : nullptr,
        .step = address<int32_t>(steps_) + i,
        .size = parameter.master.local().numel()};
    for (int s = 0; s < rule_.state_count(); ++s) slot.state[s] = address<float>(states_[i][s].local());
    slots.push_back(slot);
  }
  const kernels::UpdateArgs args{.control = address<kernels::UpdateControl>(packed),
                                 .lr = static_cast<float>(options_.step.lr),
                                 .weight_decay = static_cast<float>(options_.step.weight_decay),
                                 .cautious = options_.step.cautious_wd,
                                 .on_gpu = on_gpu,
                                 .copy_dtype = kernels::dtype_of(parameters_[0]->compute.local()),
                                 .stream = on_gpu ? kernels::stream_of(steps_) : nullptr};
  if (!rule_.update(slots, args)) throw InputError("the optimizer ", options_.name, " was compiled without CUDA");
  if (on_gpu) return;
  for (const Parameter* parameter : parameters_) parameter->refresh();
}

std::vector<StateTensor> Optimizer::state() const {
  std::vector<StateTensor> all;
  for (int64_t i = 0; i < std::ssize(parameters_); ++i) {
    all.push_back({parameters_[i]->name + "/step", {steps_.narrow(0, i, 1), Layout({1}, {})}});
    for (int s = 0; s < rule_.state_count(); ++s)
      all.push_back({str(parameters_[i]->name, "/state", s), states_[i][s]});
  }
  return all;
}

}  // namespace rhea
