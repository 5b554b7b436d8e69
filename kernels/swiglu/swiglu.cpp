#include "rhea/kernels/swiglu/swiglu.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/swiglu/launch.h"

namespace rhea::kernels {
namespace {

Tensor forward_twin(const Tensor& gate_up) {
  const Tensors halves = gate_up.to(at::kFloat).tensor_split(2, 1);
  return at::silu(halves[0]) * halves[1];
}

Tensor backward_twin(const Tensor& grad, const Tensor& gate_up) {
  const Tensors halves = gate_up.to(at::kFloat).tensor_split(2, 1);
  return at::cat({at::silu_backward(grad * halves[1], halves[0]), grad * at::silu(halves[0])}, 1);
}

SwigluArgs checked_args(const ArgCheck& check, const Tensor& gate_up, const OptionalTensor& weights) {
  check("gate_up", gate_up).floating().dims(2).contiguous();
  check.that(gate_up.size(1) % 2 == 0, "gate_up has an odd width, ", gate_up.size(1));
  if (weights) check("weights", *weights).beside(gate_up).dtype(at::kFloat).shape({gate_up.size(0)}).contiguous();
  return {.gate_up = address(gate_up),
          .weights = address<float>(weights),
          .rows = gate_up.size(0),
          .width = gate_up.size(1) / 2,
          .dtype = dtype_of(gate_up)};
}

Tensor weighted(const Tensor& x, const OptionalTensor& weights) { return weights ? x * weights->unsqueeze(1) : x; }

Tensor forward(const Tensor& gate_up, const OptionalTensor& weights) {
  SwigluArgs args = checked_args(ArgCheck("swiglu"), gate_up, weights);
  if (gate_up.is_cpu()) return weighted(forward_twin(gate_up), weights).to(gate_up.dtype());
  Tensor out = gate_up.new_empty({args.rows, args.width});
  args.out = address(out);
  if (out.is_cuda()) RHEA_LAUNCH(out, launch_swiglu, args);
  return out;
}

std::tuple<Tensor, Tensor> backward(const Tensor& grad, const Tensor& gate_up, const OptionalTensor& weights) {
  const ArgCheck check("swiglu_backward");
  SwigluArgs args = checked_args(check, gate_up, weights);
  check("grad", grad).like(gate_up).shape({args.rows, args.width}).contiguous();
  if (gate_up.is_cpu()) {
    return {backward_twin(weighted(grad, weights), gate_up).to(gate_up.dtype()),
            weights ? (forward_twin(gate_up) * grad).sum(1) : Tensor()};
  }
  const Tensor out = at::empty_like(gate_up);
  const Tensor grad_weights = weights ? at::empty_like(*weights) : Tensor();
  args.out = address(out);
  args.grad = address(grad);
  args.grad_weights = address<float>(grad_weights);
  if (out.is_cuda()) RHEA_LAUNCH(out, launch_swiglu, args);
  return {out, grad_weights};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<forward>(library, "swiglu(Tensor gate_up, Tensor? weights) -> Tensor");
  define<backward>(library, "swiglu_backward(Tensor grad, Tensor gate_up, Tensor? weights) -> (Tensor, Tensor)");
}

Tensor swiglu(const Tensor& gate_up, const OptionalTensor& weights) {
  return call<forward>("rhea::swiglu", gate_up, weights);
}

Tensor swiglu_backward(const Tensor& grad, const Tensor& gate_up) {
  return std::get<0>(call<backward>("rhea::swiglu_backward", grad, gate_up, OptionalTensor()));
}

WeightedSwigluGradients weighted_swiglu_backward(const Tensor& grad, const Tensor& gate_up, const Tensor& weights) {
  const auto [grad_gate_up, grad_weights] =
      call<backward>("rhea::swiglu_backward", grad, gate_up, OptionalTensor(weights));
  return {grad_gate_up, grad_weights};
}

}  // namespace rhea::kernels
