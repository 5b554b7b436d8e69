#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/swiglu/launch.h"

namespace rhea::kernels {
namespace {

__device__ float sigmoid(float x) { return __fdividef(1.0F, 1.0F + __expf(-x)); }

template <class T, bool Backward>
__global__ void swiglu_kernel(SwigluArgs a) {
  const int64_t packs = ceil_div(a.width, kPack);
  const int64_t row = global_thread() / packs;
  if (row >= a.rows) return;
  const int64_t column = (global_thread() - row * packs) * kPack;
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
      const float s = sigmoid(gate[i]);
      grad_gate[i] = grad[i] * up[i] * s * (1.0F + gate[i] * (1.0F - s));
      grad_up[i] = grad[i] * gate[i] * s;
    }
    store(out + wide, grad_gate, left);
    store(out + wide + a.width, grad_up, left);
  } else {
    Floats<> result;
#pragma unroll
    for (int i = 0; i < kPack; ++i) result[i] = gate[i] * sigmoid(gate[i]) * up[i];
    store(out + narrow, result, left);
  }
}

}  // namespace

void launch_swiglu(const SwigluArgs& args, Stream stream) {
  dispatch(args.dtype, [&]<class T>() {
    launch(args.grad != nullptr ? swiglu_kernel<T, true> : swiglu_kernel<T, false>,
           flat_grid(args.rows * ceil_div(args.width, kPack)), stream, args);
  });
}

}  // namespace rhea::kernels
