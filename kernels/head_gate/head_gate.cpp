#include "rhea/kernels/head_gate/head_gate.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/head_gate/launch.h"
#include "rhea/kernels/partial_sums/partial_sums.h"

namespace rhea::kernels {
namespace {

HeadGateArgs checked_gate_args(const ArgCheck& check, const Tensor& out, const Tensor& x, const Tensor& gate,
                               const OptionalTensor& weight, double eps) {
  check("x", x).floating().dims(4).contiguous();
  check("gate", gate).like(x).shape(x.sizes());
  if (weight) check("weight", *weight).like(x).shape({x.size(3)}).contiguous();
  check.that(x.size(3) > 0 && x.size(3) <= kLargestGatedHead, "heads have ", x.size(3), " channels; expected 1 to ",
             kLargestGatedHead);
  check.that(x.numel() / x.size(3) <= INT32_MAX, "there are more than 2^31 heads over all tokens");
  const Tensor rows = gate.view({x.size(0) * x.size(1), x.size(2) * x.size(3)});
  check.that(rows.size(1) <= 1 || rows.stride(1) == 1, "the gate's channels are not adjacent");
  return {.out = address(out),
          .x = address(x),
          .gate = address(gate),
          .weight = address(weight),
          .tokens = rows.size(0),
          .gate_stride = rows.stride(0),
          .heads = static_cast<int>(x.size(2)),
          .size = static_cast<int>(x.size(3)),
          .eps = static_cast<float>(eps),
          .dtype = dtype_of(x)};
}

Tensor inverse_rms_of_heads(const Tensor& x, double eps) {
  return (x.square().mean(3, /*keepdim=*/true) + eps).rsqrt();
}

Tensor gate_forward(const Tensor& x, const Tensor& gate, const OptionalTensor& weight, double eps) {
  Tensor out = x.new_empty(x.sizes());
  const HeadGateArgs args = checked_gate_args(ArgCheck("gate_heads"), out, x, gate, weight, eps);
  if (x.is_cuda()) RHEA_LAUNCH(x, launch_head_gate, args);
  if (!x.is_cpu()) return out;
  const Tensor wide = x.to(at::kFloat), z = gate.to(at::kFloat);
  return out.copy_(weight ? wide * inverse_rms_of_heads(wide, eps) * *weight * at::silu(z) : wide * z.sigmoid());
}

std::tuple<Tensor, Tensor> gate_backward_twin(const Tensor& grad_gate, const Tensor& grad, const Tensor& x,
                                              const Tensor& gate, const OptionalTensor& weight, double eps) {
  if (!weight) {
    grad_gate.copy_(at::sigmoid_backward(grad * x, gate.sigmoid()));
    return {grad * gate.sigmoid(), {}};
  }
  const Tensor inverse_rms = inverse_rms_of_heads(x, eps), unit = x * inverse_rms;
  const Tensor grad_normed = grad * at::silu(gate), grad_unit = grad_normed * *weight;
  grad_gate.copy_(at::silu_backward(grad * unit * *weight, gate));
  return {(grad_unit - unit * (grad_unit * unit).mean(3, /*keepdim=*/true)) * inverse_rms,
          (grad_normed * unit).sum(at::IntArrayRef{0, 1, 2})};
}

std::tuple<Tensor, Tensor> gate_backward(const Tensor& grad_gate, const Tensor& grad, const Tensor& x,
                                         const Tensor& gate, const OptionalTensor& weight, double eps) {
  const ArgCheck check("gate_heads_backward");
  const Tensor grad_x = x.new_empty(x.sizes());
  HeadGateArgs args = checked_gate_args(check, grad_x, x, gate, weight, eps);
  check("grad", grad).like(x).shape(x.sizes()).contiguous();
  check.that(checked_gate_args(check, grad_x, x, grad_gate, weight, eps).gate_stride == args.gate_stride,
             "grad_gate lacks the gate's strides");
  if (x.is_cpu()) {
    const auto [wide, grad_weight] =
        gate_backward_twin(grad_gate, grad.to(at::kFloat), x.to(at::kFloat), gate.to(at::kFloat), weight, eps);
    return {grad_x.copy_(wide), grad_weight};
  }
  const Tensor partials = weight ? x.new_empty({kHeadGateBlocks, x.size(3)}, at::kFloat) : Tensor();
  args.grad = address(grad);
  args.grad_gate = address(grad_gate);
  args.weight_partials = address<float>(partials);
  if (x.is_cuda()) RHEA_LAUNCH(x, launch_head_gate_backward, args);
  return {grad_x, weight ? sum_partials(partials) : Tensor()};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<gate_forward>(library, "gate_heads(Tensor x, Tensor gate, Tensor? weight, float eps) -> Tensor");
  define<gate_backward>(library,
                        "gate_heads_backward(Tensor(a!) grad_gate, Tensor grad, Tensor x, Tensor gate, Tensor? weight, "
                        "float eps) -> (Tensor, Tensor)");
}

Tensor gate_heads(const Tensor& x, const Tensor& gate, const HeadNorm& norm) {
  return call<gate_forward>("rhea::gate_heads", x, gate, norm.weight, norm.eps);
}

HeadGateGradients gate_heads_backward(const Tensor& grad_gate, const Tensor& grad, const Tensor& x, const Tensor& gate,
                                      const HeadNorm& norm) {
  const auto [grad_x, grad_weight] =
      call<gate_backward>("rhea::gate_heads_backward", grad_gate, grad, x, gate, norm.weight, norm.eps);
  return {grad_x, grad_weight};
}

}  // namespace rhea::kernels
