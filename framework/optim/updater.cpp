#include "rhea/framework/optim/updater.h"

#include <map>

#include "rhea/framework/runtime/device_struct.h"
#include "rhea/kernels/common/op.h"

namespace rhea {
namespace {

using kernels::address;
using kernels::UpdateControl;

class ElementwiseUpdater final : public Updater {
 public:
  ElementwiseUpdater(Parameters parameters, GroupOptions group)
      : parameters_(std::move(parameters)),
        group_(std::move(group)),
        rule_(dynamic_cast<ElementwiseRule&>(*group_.rule)) {
    const at::TensorOptions fp32 = parameters_.at(0)->master.local().options();
    steps_ = at::zeros({std::ssize(parameters_)}, fp32.dtype(at::kInt));
    for (const Parameter* parameter : parameters_) {
      auto& states = states_.emplace_back();
      for (int s = 0; s < rule_.state_count(); ++s)
        states.push_back(ShardedTensor::zeros(parameter->layout(), fp32.dtype(state_dtype(group_.step))));
    }
  }

  void step(const Tensor& control) override {
    const Tensor applied = (DeviceStruct<UpdateControl>(control)[&UpdateControl::skip] == 0).to(at::kInt);
    std::map<at::ScalarType, std::vector<kernels::UpdateSlot>> by_gradient_dtype;
    for (int64_t i = 0, run = 0; i <= std::ssize(parameters_); ++i) {
      if (i < std::ssize(parameters_) && parameters_[i]->has_grad) {
        by_gradient_dtype[parameters_[i]->grad.local().scalar_type()].push_back(slot(i));
      } else {
        steps_.slice(0, run, i) += applied;  // One launch for each run of parameters with a gradient.
        run = i + 1;
      }
    }
    kernels::UpdateArgs args = update_args(group_.step, *parameters_[0], control);
    for (const auto& [dtype, slots] : by_gradient_dtype) {
      args.bf16_grads = dtype == at::kBFloat16;
      if (!rule_.update(slots, args)) throw InputError("the optimizer ", group_.name, " was compiled without CUDA");
    }
  }

  std::vector<StateTensor> state() const override {
    std::vector<StateTensor> all;
    for (int64_t i = 0; i < std::ssize(parameters_); ++i) {
      const Layout one({1}, {}, parameters_[i]->layout().placement());
      all.push_back({parameters_[i]->name + "/step", {steps_.narrow(0, i, one.box().numel()), one}});
      for (int s = 0; s < rule_.state_count(); ++s)
        all.push_back({str(parameters_[i]->name, "/state", s), states_[i][s]});
    }
    return all;
  }

 private:
  kernels::UpdateSlot slot(int64_t i) const {
    const Parameter& parameter = *parameters_[i];
    kernels::UpdateSlot slot{.target = update_target(parameter),
                             .grad = address(parameter.grad.local()),
                             .step = address<int32_t>(steps_) + i,
                             .size = parameter.master.local().numel()};
    for (int s = 0; s < rule_.state_count(); ++s) slot.state[s] = address(states_[i][s].local());
    return slot;
  }

  Parameters parameters_;
  GroupOptions group_;
  const ElementwiseRule& rule_;
  std::vector<std::vector<ShardedTensor>> states_;
  Tensor steps_;  // int32, one for each parameter.
};

}  // namespace

std::unique_ptr<Updater> make_elementwise_updater(Parameters parameters, const GroupOptions& group) {
  return std::make_unique<ElementwiseUpdater>(std::move(parameters), group);
}

kernels::UpdateTarget update_target(const Parameter& parameter, int64_t offset) {
  const Tensor& copy = parameter.compute.local();
  return {.weight = address<float>(parameter.master.local()) + offset,
          .copy = copy.is_cuda() && parameter.has_compute_copy() ? address<uint16_t>(copy) + offset : nullptr,
          .update = parameter.update ? address<float>(parameter.update->local()) + offset : nullptr};
}

kernels::UpdateArgs update_args(const StepOptions& step, const Parameter& any, const Tensor& control) {
  return {.control = address<UpdateControl>(control),
          .lr = static_cast<float>(step.lr),
          .weight_decay = static_cast<float>(step.weight_decay),
          .cautious = step.cautious_wd,
          .on_gpu = control.is_cuda(),
          .copy_dtype = kernels::dtype_of(any.compute.local()),
          .bf16_state = step.bf16_state,
          .stream = control.is_cuda() ? kernels::stream_of(control) : nullptr};
}

}  // namespace rhea
