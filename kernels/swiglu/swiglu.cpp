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

SwigluArgs checked_args(const ArgCheck& check, const Tensor& gate_up) {
  check("gate_up", gate_up).floating().dims(2).contiguous();
  check.that(gate_up.size(1) % 2 == 0, "gate_up has an odd width, ", gate_up.size(1));
  return {
      .gate_up = address(gate_up), .rows = gate_up.size(0), .width = gate_up.size(1) / 2, .dtype = dtype_of(gate_up)};
}

Tensor forward(const Tensor& gate_up) {
  SwigluArgs args = checked_args(ArgCheck("swiglu"), gate_up);
  if (gate_up.is_cpu()) return forward_twin(gate_up).to(gate_up.dtype());
  Tensor out = gate_up.new_empty({args.rows, args.width});
  args.out = address(out);
  if (out.is_cuda()) RHEA_LAUNCH(out, launch_swiglu, args);
  return out;
}

Tensor backward(const Tensor& grad, const Tensor& gate_up) {
  const ArgCheck check("swiglu_backward");
  SwigluArgs args = checked_args(check, gate_up);
  check("grad", grad).like(gate_up).shape({args.rows, args.width}).contiguous();
  if (gate_up.is_cpu()) return backward_twin(grad, gate_up).to(gate_up.dtype());
  Tensor out = at::empty_like(gate_up);
  args.out = address(out);
  args.grad = address(grad);
  if (out.is_cuda()) RHEA_LAUNCH(out, launch_swiglu, args);
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<forward>(library, "swiglu(Tensor gate_up) -> Tensor");
  define<backward>(library, "swiglu_backward(Tensor grad, Tensor gate_up) -> Tensor");
}

Tensor swiglu(const Tensor& gate_up) { return call<forward>("rhea::swiglu", gate_up); }

Tensor swiglu_backward(const Tensor& grad, const Tensor& gate_up) {
  return call<backward>("rhea::swiglu_backward", grad, gate_up);
}

}  // namespace rhea::kernels
