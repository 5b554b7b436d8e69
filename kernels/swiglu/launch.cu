#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/swiglu/formula.cuh"
#include "rhea/kernels/swiglu/launch.h"

namespace rhea::kernels {
namespace {

/// Handles one pack. In the backward pass, returns its share of the row weight's gradient.
template <class T, bool Backward>
__device__ float swiglu_pack(const SwigluArgs& a, int64_t row, int64_t column) {
  const float weight = a.weights != nullptr ? a.weights[row] : 1;
  float grad_weight = 0;
  const int64_t left = a.width - column;
  const int64_t narrow = row * a.width + column;
  const int64_t wide = narrow + row * a.width;
  const auto gate = load(static_cast<const T*>(a.gate_up) + wide, left);
  const auto up = load(static_cast<const T*>(a.gate_up) + wide + a.width, left);
  T* out = static_cast<T*>(a.out);
  if constexpr (Backward) {
    const auto grad = load(static_cast<const T*>(a.grad) + narrow, left);
    Floats<> grad_gate;
    Floats<> grad_up;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const Swiglu unit(gate[i], up[i]);
      grad_gate[i] = unit.grad_gate(weight * grad[i]);
      grad_up[i] = unit.grad_up(weight * grad[i]);
      grad_weight += grad[i] * unit.value();
    }
    store(out + wide, grad_gate, left);
    store(out + wide + a.width, grad_up, left);
  } else {
    Floats<> result;
#pragma unroll
    for (int i = 0; i < kPack; ++i) result[i] = weight * Swiglu(gate[i], up[i]).value();
    store(out + narrow, result, left);
  }
  return grad_weight;
}

template <class T, bool Backward>
__global__ void swiglu_kernel(SwigluArgs a) {
  const int64_t packs = ceil_div(a.width, kPack);
  const int64_t row = global_thread() / packs;
  if (row < a.rows) swiglu_pack<T, Backward>(a, row, (global_thread() - row * packs) * kPack);
}

/// One warp for each row, since the weight's gradient is a sum over it.
template <class T>
__global__ void weighted_backward_kernel(SwigluArgs a) {
  const int64_t row = global_thread() / kWarp;
  if (row >= a.rows) return;
  float sum = 0;
  for (int64_t column = threadIdx.x % kWarp * kPack; column < a.width; column += kWarp * kPack)
    sum += swiglu_pack<T, true>(a, row, column);
  sum = reduce_lanes(sum);
  if (threadIdx.x % kWarp == 0) a.grad_weights[row] = sum;
}

}  // namespace

void launch_swiglu(const SwigluArgs& args, Stream stream) {
  dispatch(args.dtype, [&]<class T>() {
    if (args.grad_weights != nullptr)
      return launch(weighted_backward_kernel<T>, flat_grid(args.rows * kWarp), stream, args);
    launch(args.grad != nullptr ? swiglu_kernel<T, true> : swiglu_kernel<T, false>,
           flat_grid(args.rows * ceil_div(args.width, kPack)), stream, args);
  });
}

}  // namespace rhea::kernels
