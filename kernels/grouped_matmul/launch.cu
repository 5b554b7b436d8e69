// A plain tiled product in fp32, for the dtypes, sizes and GPUs that have no tensor-core kernel with device offsets.
#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/grouped_matmul/launch.h"

namespace rhea::kernels {
namespace {

constexpr int kTile = 64;
constexpr int kDepth = 16;
constexpr int kSide = 16;  // Threads along each side of a tile.
constexpr int kEach = kTile / kSide;

/// One side of a tile's product: `size` rows or columns, each running along k.
template <class T>
struct Operand {
  const T* data;
  int64_t size, stride, k_stride;

  __device__ void stage(float (&tile)[kDepth][kTile + 1], int64_t first_k, int64_t depth) const {
    for (int e = static_cast<int>(threadIdx.x); e < kDepth * kTile; e += kSide * kSide) {
      const int k = k_stride == 1 ? e % kDepth : e / kTile;  // Neighbouring threads read neighbouring elements.
      const int i = k_stride == 1 ? e / kDepth : e % kTile;
      tile[k][i] =
          i < size && first_k + k < depth ? static_cast<float>(data[i * stride + (first_k + k) * k_stride]) : 0;
    }
  }
};

template <class T, class Out>
__device__ void multiply_tile(Out* out, int64_t out_stride, Operand<T> a, Operand<T> b, int64_t depth,
                              bool accumulate) {
  __shared__ float left[kDepth][kTile + 1];
  __shared__ float right[kDepth][kTile + 1];
  const int row = static_cast<int>(threadIdx.x / kSide);
  const int column = static_cast<int>(threadIdx.x % kSide);
  float sums[kEach * kEach] = {};
  for (int64_t first_k = 0; first_k < depth; first_k += kDepth) {
    a.stage(left, first_k, depth);
    b.stage(right, first_k, depth);
    __syncthreads();
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int s = 0; s < kEach * kEach; ++s)
        sums[s] += left[k][row + s / kEach * kSide] * right[k][column + s % kEach * kSide];
    }
    __syncthreads();
  }
#pragma unroll
  for (int s = 0; s < kEach * kEach; ++s) {
    const int i = row + s / kEach * kSide;
    const int j = column + s % kEach * kSide;
    if (i < a.size && j < b.size)
      out[i * out_stride + j] =
          static_cast<Out>(sums[s] + (accumulate ? static_cast<float>(out[i * out_stride + j]) : 0));
  }
}

template <class T>
__global__ void rows_kernel(GroupedArgs g) {
  const int64_t column = int64_t{blockIdx.y} * kTile;
  int64_t tile = blockIdx.x;
  for (int64_t group = 0, begin = 0; group < g.groups; begin = g.ends[group++]) {
    const int64_t row = begin + tile * kTile;
    if (row < g.ends[group]) {
      const Operand<T> a{static_cast<const T*>(g.a) + row * g.a_width, g.ends[group] - row, g.a_width, 1};
      const Operand<T> b{static_cast<const T*>(g.b) + group * g.a_width * g.out_width + column * g.b_n_stride,
                         g.out_width - column, g.b_n_stride, g.b_k_stride};
      return multiply_tile(static_cast<T*>(g.out) + row * g.out_width + column, g.out_width, a, b, g.a_width, false);
    }
    tile -= ceil_div(g.ends[group] - begin, kTile);
  }
}

template <class T, class Out>
__global__ void outer_kernel(GroupedArgs g) {
  const int64_t group = blockIdx.z;
  const int64_t begin = group > 0 ? g.ends[group - 1] : 0;
  const int64_t row = int64_t{blockIdx.x} * kTile;
  const int64_t column = int64_t{blockIdx.y} * kTile;
  const Operand<T> a{static_cast<const T*>(g.a) + begin * g.a_width + row, g.a_width - row, 1, g.a_width};
  const Operand<T> b{static_cast<const T*>(g.b) + begin * g.out_width + column, g.out_width - column, 1, g.out_width};
  multiply_tile(static_cast<Out*>(g.out) + (group * g.a_width + row) * g.out_width + column, g.out_width, a, b,
                g.ends[group] - begin, g.accumulate);
}

}  // namespace

void launch_grouped(const GroupedArgs& g, Stream stream) {
  const dim3 blocks(g.outer ? ceil_div(g.a_width, kTile) : ceil_div(g.rows, kTile) + g.groups,
                    ceil_div(g.out_width, kTile), g.outer ? g.groups : 1);
  dispatch(g.dtype, [&]<class T>() {
    const auto outer = g.out_is_fp32 ? outer_kernel<T, float> : outer_kernel<T, T>;
    launch(g.outer ? outer : rows_kernel<T>, {blocks, kSide * kSide}, stream, g);
  });
}

}  // namespace rhea::kernels
