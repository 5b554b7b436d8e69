// blockDim.x neighbouring lanes hold one head in registers, N channels each.
#include <bit>

#include "rhea/kernels/activation/swiglu.cuh"
#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/head_gate/launch.h"

namespace rhea::kernels {
namespace {

constexpr int kThreads = 256;

template <class T, int N>
struct GatedHead {
  int left;
  int64_t place, gate_place;
  Pack<T, N> x, gate;

  __device__ GatedHead(const HeadGateArgs& a, int64_t index) {
    const auto channel = static_cast<int>(threadIdx.x * N);
    left = index < a.tokens * a.heads ? a.size - channel : 0;
    place = index * a.size + channel;
    gate_place = place + static_cast<uint32_t>(index) / a.heads * (a.gate_stride - int64_t{a.heads} * a.size);
    x = load<N>(static_cast<const T*>(a.x) + place, left);
    gate = load<N>(static_cast<const T*>(a.gate) + gate_place, left);
  }

  __device__ static float mean(const HeadGateArgs& a, float sum) {
    return __fdividef(reduce_lanes(sum, static_cast<int>(blockDim.x)), static_cast<float>(a.size));
  }

  __device__ float inverse_rms(const HeadGateArgs& a) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) squares += x[i] * x[i];
    return rsqrtf(mean(a, squares) + a.eps);
  }

  __device__ static Pack<T, N> weight(const HeadGateArgs& a) {
    const auto channel = static_cast<int>(threadIdx.x * N);
    return load<N>(static_cast<const T*>(a.weight) + channel, a.weight != nullptr ? a.size - channel : 0);
  }
};

template <class T, int N>
__global__ void __launch_bounds__(kThreads) gate_kernel(const __grid_constant__ HeadGateArgs a) {
  const GatedHead<T, N> head(a, int64_t{blockIdx.x} * blockDim.y + threadIdx.y);
  Floats<N> y;
  if (a.weight != nullptr) {
    const auto weight = head.weight(a);
    const float inverse_rms = head.inverse_rms(a);
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] = Swiglu(head.gate[i], head.x[i] * inverse_rms * weight[i]).value();
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] = head.x[i] * squash(head.gate[i]);
  }
  store(static_cast<T*>(a.out) + head.place, y, head.left);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads, 32 / N) gate_backward_kernel(const __grid_constant__ HeadGateArgs a) {
  const auto weight = GatedHead<T, N>::weight(a);
  Floats<N> grad_weight{};
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < a.tokens * a.heads;
       first += int64_t{gridDim.x} * blockDim.y) {
    const GatedHead<T, N> head(a, first + threadIdx.y);
    const auto grad = load<N>(static_cast<const T*>(a.grad) + head.place, head.left);
    Floats<N> grad_x, grad_gate;
    if (a.weight != nullptr) {
      const float inverse_rms = head.inverse_rms(a);
      float along = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float unit = head.x[i] * inverse_rms;
        const Swiglu y(head.gate[i], unit * weight[i]);
        grad_gate[i] = y.grad_gate(grad[i]);
        grad_weight[i] += y.grad_up(grad[i]) * unit;
        grad_x[i] = y.grad_up(grad[i]) * weight[i];
        along += grad_x[i] * unit;
      }
      along = head.mean(a, along) * inverse_rms;
#pragma unroll
      for (int i = 0; i < N; ++i) grad_x[i] = (grad_x[i] - head.x[i] * along) * inverse_rms;
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float sigmoid = squash(head.gate[i]);
        grad_x[i] = grad[i] * sigmoid;
        grad_gate[i] = grad_x[i] * head.x[i] * (1 - sigmoid);
      }
    }
    store(static_cast<T*>(a.out) + head.place, grad_x, head.left);
    store(static_cast<T*>(a.grad_gate) + head.gate_place, grad_gate, head.left);
  }
  if (a.weight == nullptr) return;
  __shared__ float partials[kThreads * N];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int i = 0; i < N; ++i) partials[thread * N + i] = grad_weight[i];
  __syncthreads();
  for (auto channel = static_cast<int>(thread); channel < a.size; channel += kThreads) {
    float sum = 0;
    for (unsigned y = 0; y < blockDim.y; ++y) sum += partials[y * blockDim.x * N + channel];
    a.weight_partials[blockIdx.x * a.size + channel] = sum;
  }
}

/// Calls function<T, N>(threads).
template <class Function>
void dispatch_size(const HeadGateArgs& a, const Function& function) {
  const auto threads = [&](int each) {
    const unsigned lanes = std::bit_ceil(static_cast<unsigned>(ceil_div(a.size, each)));
    return dim3(lanes, kThreads / lanes);
  };
  dispatch(a.dtype, [&]<class T>() {
    if (a.size <= kWarp * kPack) return function.template operator()<T, kPack>(threads(kPack));
    function.template operator()<T, 2 * kPack>(threads(2 * kPack));
  });
}

}  // namespace

void launch_head_gate(const HeadGateArgs& args, Stream stream) {
  dispatch_size(args, [&]<class T, int N>(dim3 threads) {
    launch(gate_kernel<T, N>, {static_cast<unsigned>(ceil_div(args.tokens * args.heads, threads.y)), threads}, stream,
           args);
  });
}

void launch_head_gate_backward(const HeadGateArgs& args, Stream stream) {
  dispatch_size(args, [&]<class T, int N>(dim3 threads) {
    launch(gate_backward_kernel<T, N>, {kHeadGateBlocks, threads}, stream, args);
  });
}

}  // namespace rhea::kernels
