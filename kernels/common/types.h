// What an op and its launcher share. Needs neither LibTorch nor the CUDA toolkit.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define RHEA_HOST_DEVICE __host__ __device__
#else
#define RHEA_HOST_DEVICE
#endif

struct CUstream_st;

namespace rhea {

RHEA_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
RHEA_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

namespace kernels {

using Stream = CUstream_st*;  // cudaStream_t

enum class Dtype : uint8_t { kFloat32, kFloat16, kBFloat16 };

}  // namespace kernels
}  // namespace rhea
