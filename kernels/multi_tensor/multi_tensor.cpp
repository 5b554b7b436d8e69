#include "rhea/kernels/multi_tensor/multi_tensor.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/multi_tensor/launch.h"

namespace rhea {
namespace {

using kernels::address;
using kernels::ArgCheck;
using kernels::dtype_of;
using kernels::Factor;

void check_list(const ArgCheck& check, std::string_view name, const Tensors& list, const Tensor& flag) {
  check("flag", flag).scalar(at::kInt);
  for (size_t k = 0; k < list.size(); ++k) {
    check(c10::str(name, "[", k, "]"), list[k]).floating().like(list[0]).beside(flag).contiguous();
  }
}

Factor checked_factor(const ArgCheck& check, const ScaleFactor& scale, const Tensor& flag) {
  const Tensor* tensor = std::get_if<Tensor>(&scale);
  if (tensor == nullptr) return {.value = std::get<float>(scale)};
  check("scale", *tensor).scalar(at::kFloat).beside(flag);
  return {.address = address<float>(*tensor)};
}

void flag_non_finite(const Tensor& values, const Tensor& flag) { flag.masked_fill_(~values.isfinite().all(), 1); }

}  // namespace

void multi_tensor_scale(const Tensors& inputs, const Tensors& outputs, const ScaleFactor& scale, const Tensor& flag) {
  const ArgCheck check("multi_tensor_scale");
  check.that(inputs.size() == outputs.size(), "there are ", inputs.size(), " inputs but ", outputs.size(), " outputs");
  check_list(check, "inputs", inputs, flag);
  check_list(check, "outputs", outputs, flag);
  const Factor factor = checked_factor(check, scale, flag);
  std::vector<kernels::ScaleSlot> slots;
  int64_t elements = 0;
  for (size_t k = 0; k < inputs.size(); ++k) {
    check(c10::str("outputs[", k, "]"), outputs[k]).shape(inputs[k].sizes());
    slots.push_back({address(inputs[k]), address(outputs[k]), inputs[k].numel()});
    elements += inputs[k].numel();
  }

  if (elements == 0) {  // No result will show a bad scale.
    flag_non_finite(factor.address != nullptr ? std::get<Tensor>(scale) : flag.new_full({}, factor.value, at::kFloat),
                    flag);
  } else if (flag.is_cuda()) {
    RHEA_LAUNCH(flag, kernels::launch_scale, slots, dtype_of(inputs[0]), dtype_of(outputs[0]), factor,
                address<int32_t>(flag));
  } else if (flag.is_cpu()) {
    for (size_t k = 0; k < inputs.size(); ++k)
      flag_non_finite(outputs[k].copy_(inputs[k].to(at::kFloat) * factor.get()), flag);
  }
}

L2Norms multi_tensor_l2_norm(const Tensors& tensors, const ScaleFactor& scale, const Tensor& flag, bool per_tensor) {
  const ArgCheck check("multi_tensor_l2_norm");
  check_list(check, "tensors", tensors, flag);
  const Factor factor = checked_factor(check, scale, flag);
  std::vector<kernels::SquaresSlot> slots;
  Shape partial_counts;
  for (const Tensor& tensor : tensors) {
    slots.push_back({address(tensor), tensor.numel()});
    partial_counts.push_back(flag.is_cuda() ? ceil_div(tensor.numel(), kernels::kChunkSize) : 1);
  }

  const Tensor partials = flag.new_empty({c10::sum_integers(partial_counts)}, at::kFloat);
  if (flag.is_cuda() && !tensors.empty()) {
    RHEA_LAUNCH(flag, kernels::launch_squares, slots, dtype_of(tensors[0]), factor, address<float>(partials));
  } else if (flag.is_cpu()) {
    for (int64_t k = 0; k < partials.size(0); ++k)
      partials[k] = (tensors[k].to(at::kFloat) * factor.get()).square_().sum();
  }

  L2Norms norms{.total = partials.sum().sqrt()};
  flag_non_finite(norms.total, flag);
  if (per_tensor) {
    Tensors sums = partials.split_with_sizes(partial_counts);
    for (Tensor& sum : sums) sum = sum.sum();
    norms.per_tensor = sums.empty() ? partials : at::stack(sums).sqrt();
  }
  return norms;
}

}  // namespace rhea
