#include "rhea/framework/optim/cohort.h"

#include "rhea/kernels/common/op.h"

namespace rhea {

kernels::UpdateTarget Cohort::target(const Parameter& parameter, int64_t offset) const {
  using kernels::address;
  const Tensor& copy = parameter.compute.local();
  const Tensor update = is_on_ball ? updates.at(&parameter) : parameter.update ? parameter.update->local() : Tensor();
  const Operand codes = copy.is_cuda() ? parameter.quantized.value_or(Operand()) : Operand();
  return {.weight = address<float>(parameter.master.local()) + offset,
          .copy = copy.is_cuda() && parameter.has_compute_copy() ? address<uint16_t>(copy) + offset : nullptr,
          .update = update.defined() ? address<float>(update) + offset : nullptr,
          .codes = codes.values.defined() ? address<uint8_t>(codes.values) + offset : nullptr,
          .range = address<kernels::Float8Range>(codes.range)};
}

kernels::UpdateArgs Cohort::args(const Tensor& control) const {
  return {.control = kernels::address<kernels::UpdateControl>(control),
          .lr = static_cast<float>(step.lr),
          .weight_decay = static_cast<float>(step.weight_decay),
          .cautious = step.cautious_wd,
          .on_gpu = control.is_cuda(),
          .copy_dtype = kernels::dtype_of(parameters.at(0)->compute.local()),
          .bf16_state = step.bf16_state,
          .stream = control.is_cuda() ? kernels::stream_of(control) : nullptr,
          .only_records = is_on_ball,
          .options = kernels::address(ramped)};
}

}  // namespace rhea
