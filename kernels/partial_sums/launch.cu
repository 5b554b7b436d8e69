#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/partial_sums/launch.h"

namespace rhea::kernels {
namespace {

constexpr int kAcross = 16, kDown = kWarp;

__global__ void __launch_bounds__(kAcross* kDown)
    sum_kernel(float* sums, const float* partials, int64_t rows, int64_t columns) {
  __shared__ float shares[kDown][kAcross + 1];
  const int64_t first = int64_t{blockIdx.x} * kAcross, column = first + threadIdx.x % kAcross;
  float share = 0;
#pragma unroll 8
  for (int64_t row = threadIdx.x / kAcross; row < rows; row += kDown)
    share += partials[row * columns + min(column, columns - 1)];
  shares[threadIdx.x / kAcross][threadIdx.x % kAcross] = share;
  __syncthreads();
  const unsigned warp = threadIdx.x / kWarp;
  const float sum = reduce_lanes(shares[lane_of_warp()][warp]);
  if (lane_of_warp() == 0 && first + warp < columns) sums[first + warp] = sum;
}

}  // namespace

void launch_sum_partials(float* sums, const float* partials, int64_t rows, int64_t columns, Stream stream) {
  launch(sum_kernel, {static_cast<unsigned>(ceil_div(columns, kAcross)), kAcross * kDown}, stream, sums, partials, rows,
         columns);
}

}  // namespace rhea::kernels
