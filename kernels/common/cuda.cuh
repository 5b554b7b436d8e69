// Reductions and launch helpers for the CUDA launchers.
#pragma once

#include <cuda_runtime.h>

#include <numbers>
#include <stdexcept>
#include <string>

#include "rhea/kernels/common/pack.cuh"

namespace rhea::kernels {

constexpr int kWarp = 32;

constexpr float kLog2E = std::numbers::log2e_v<float>;

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Combines `value` over each run of `lanes` lanes, a power of two. The whole warp must call it.
template <class Combine = Sum>
__device__ float reduce_lanes(float value, int lanes = kWarp, Combine combine = {}) {
  for (int step = lanes / 2; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(~0U, value, step));
  return value;
}

/// Combines `value` over the threads that share threadIdx.y, in a fixed order. The whole block must call it, and
/// blockDim.x must be a multiple of the warp size.
template <class Combine = Sum>
__device__ float reduce_row(float value, Combine combine = {}) {
  __shared__ float partials[kWarp];
  value = reduce_lanes(value, kWarp, combine);
  const unsigned warps = blockDim.x / kWarp;
  if (warps == 1) return value;
  float* row = partials + threadIdx.y * warps;
  __syncthreads();  // The previous call's readers are done.
  if (threadIdx.x % kWarp == 0) row[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = row[0];
  for (unsigned w = 1; w < warps; ++w) value = combine(value, row[w]);
  return value;
}

__device__ inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

__device__ inline int lane_of_warp() { return static_cast<int>(threadIdx.x % kWarp); }
__device__ inline int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

/// Calls the template lambda `function` with the element type that `dtype` names.
template <class Function>
void dispatch(Dtype dtype, const Function& function) {
  switch (dtype) {
    case Dtype::kFloat32:
      return function.template operator()<float>();
    case Dtype::kFloat16:
      return function.template operator()<__half>();
    case Dtype::kBFloat16:
      return function.template operator()<__nv_bfloat16>();
  }
}

/// The same, for a choice between bf16 and fp32.
template <class Function>
void dispatch_bf16(bool is_bf16, const Function& function) {
  return is_bf16 ? function.template operator()<__nv_bfloat16>() : function.template operator()<float>();
}

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
};

/// A grid with one thread for each of `count` items.
inline Grid flat_grid(int64_t count) {
  constexpr int kThreads = 256;
  return {.blocks = static_cast<unsigned>(ceil_div(count, kThreads)), .threads = kThreads};
}

template <class... Params>
void launch(void (*kernel)(Params...), const Grid& grid, Stream stream, const std::type_identity_t<Params>&... args) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) return;  // CUDA rejects an empty grid.
  const void* addresses[] = {static_cast<const void*>(&args)...};
  check_cuda(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid.blocks, grid.threads,
                              const_cast<void**>(addresses), grid.shared_bytes, stream));
}

}  // namespace rhea::kernels
