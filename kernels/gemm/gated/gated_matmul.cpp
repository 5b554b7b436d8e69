#include "rhea/kernels/gemm/gated/gated_matmul.h"

#include "rhea/kernels/activation/activation.h"
#include "rhea/kernels/common/beside_collectives.h"
#include "rhea/kernels/common/op.h"
#include "rhea/kernels/gemm/dense/matmul.h"
#include "rhea/kernels/gemm/gated/launch.h"

namespace rhea::kernels {
namespace {

/// Returns false, having done nothing, for tensors that the fused kernel does not take.
bool run_fused(const Tensor& x, const Tensor& weight, const Tensor& gate_up, const Tensor& out, Nonlinearity f,
               bool backward, const OptionalTensor& hidden = {}) {
  const int64_t width = gate_up.size(1) / 2;
  if (x.element_size() != 2 || !suits_gated_kernel(x, width, f) ||
      !std::ranges::all_of(Tensors{weight, gate_up, hidden.value_or(out)}, is_aligned)) {
    return false;
  }
  const Tensor counter = tile_counter(x);
  const GatedMatmulArgs args{.x = address(x),
                             .weight = address(weight),
                             .gate_up = address(gate_up),
                             .out = address(out),
                             .rows = static_cast<int>(x.size(0)),
                             .dim = static_cast<int>(x.size(1)),
                             .width = static_cast<int>(width),
                             .backward = backward,
                             .dtype = dtype_of(x),
                             .function = f,
                             .hidden = address(hidden),
                             .next_tile = address<int>(counter)};
  RHEA_LAUNCH_ON_HOPPER(x, launch_gated_matmul, args);
  return true;
}

std::tuple<Tensor, Tensor> forward(const Tensor& x, const Tensor& weight, int64_t function) {
  const auto f = static_cast<Nonlinearity>(function);
  const ArgCheck check("gated_matmul");
  check("x", x).floating().dims(2).contiguous();
  check("weight", weight).like(x).dims(2).shape({weight.size(0) / 2 * 2, x.size(1)}).contiguous();
  const Tensor gate_up = x.new_empty({x.size(0), weight.size(0)});
  if (const Tensor hidden = x.new_empty({x.size(0), weight.size(0) / 2});
      run_fused(x, weight, gate_up, hidden, f, false))
    return {gate_up, hidden};
  matmul_into(gate_up, x, weight.t());
  return {gate_up, activate(gate_up, {.function = f})};
}

Tensor backward(const Tensor& grad, const Tensor& down, const Tensor& gate_up, int64_t function,
                const OptionalTensor& hidden) {
  const auto f = static_cast<Nonlinearity>(function);
  const ArgCheck check("gated_matmul_backward");
  check("grad", grad).floating().dims(2).contiguous();
  check("down", down).like(grad).dims(2).shape({grad.size(1), down.size(1)}).contiguous();
  check("gate_up", gate_up).like(grad).shape({grad.size(0), 2 * down.size(1)}).contiguous();
  if (hidden) check("hidden", *hidden).like(grad).shape({grad.size(0), down.size(1)}).contiguous();
  if (Tensor out = at::empty_like(gate_up); run_fused(grad, down, gate_up, out, f, true, hidden)) return out;
  if (hidden) hidden->copy_(activate(gate_up, {.function = f}));
  return activate_backward(kernels::matmul(grad, down), gate_up, {.function = f}).x;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<forward>(library, "gated_matmul(Tensor x, Tensor weight, int function=0) -> (Tensor, Tensor)");
  define<backward>(library,
                   "gated_matmul_backward(Tensor grad, Tensor down, Tensor gate_up, int function=0, Tensor(a!)? "
                   "hidden=None) -> Tensor");
}

bool suits_gated_kernel(const Tensor& x, int64_t width, Nonlinearity f) {
  constexpr int64_t kSmallest = 128;  // Below half a tile, most of the kernel's work would be padding.
  return (f == Nonlinearity::kSilu || f == Nonlinearity::kGeluTanh) && has_hopper_kernels(x) && is_aligned(x) &&
         width % 8 == 0 && std::min({x.size(0), x.size(1), width}) >= kSmallest;
}

GatedProduct gated_matmul(const Tensor& x, const Tensor& weight, Nonlinearity f) {
  const auto [gate_up, hidden] = call<forward>("rhea::gated_matmul", x, weight, static_cast<int64_t>(f));
  return {gate_up, hidden};
}

Tensor gated_matmul_backward(const Tensor& grad, const Tensor& down, const Tensor& gate_up, Nonlinearity f,
                             const OptionalTensor& hidden) {
  return call<backward>("rhea::gated_matmul_backward", grad, down, gate_up, static_cast<int64_t>(f), hidden);
}

}  // namespace rhea::kernels
