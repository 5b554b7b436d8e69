// The threads that share threadIdx.y hold one row in registers, `Packs` packs each.
#include <algorithm>

#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/float8/quantizer.cuh"
#include "rhea/kernels/rms_norm/launch.h"

namespace rhea::kernels {
namespace {

constexpr int kMaxThreads = 512;
// Narrow rows share a block, up to this many threads.
constexpr int kForwardThreads = 384, kBackwardThreads = kMaxThreads;

__device__ int column_of(int pack) { return static_cast<int>((pack * blockDim.x + threadIdx.x) * kPack); }

template <class T, int Packs, bool ToFloat8>
__global__ void __launch_bounds__(kMaxThreads) forward_kernel(RmsNormArgs a) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int width = row < a.rows ? a.width : 0;
  const int64_t start = row * a.width;
  Pack<T> x[Packs];
  float squares = 0;
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    const int column = column_of(p);
    x[p] = load(static_cast<const T*>(a.x) + start + column, width - column);
    if (a.addend != nullptr) {
      const auto addend = load(static_cast<const T*>(a.addend) + start + column, width - column);
      Floats<> sum;
#pragma unroll
      for (int i = 0; i < kPack; ++i) sum[i] = x[p][i] + addend[i];
      x[p] = Pack<T>::rounded(sum);
      store(static_cast<T*>(a.sum) + start + column, x[p], width - column);
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) squares += x[p][i] * x[p][i];
  }
  const float inverse_rms = rsqrtf(reduce_row(squares) / static_cast<float>(a.width) + a.eps);
  if (threadIdx.x == 0 && row < a.rows) a.inverse_rms[row] = inverse_rms;
  Quantizer quantizer(ToFloat8 ? a.range : nullptr);
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    const int column = column_of(p);
    const auto weight = load(static_cast<const T*>(a.weight) + column, width - column);
    Floats<> normed;
#pragma unroll
    for (int i = 0; i < kPack; ++i) normed[i] = x[p][i] * inverse_rms * (a.offset + weight[i]);
    if constexpr (ToFloat8) {
      if (column < width)
        *reinterpret_cast<uint2*>(static_cast<uint8_t*>(a.normed) + start + column) = quantizer(normed);
    } else {
      store(static_cast<T*>(a.normed) + start + column, normed, width - column);
    }
  }
  if constexpr (ToFloat8) quantizer.report();
}

/// Adds `values` over threadIdx.y; the result is in the threads of row 0.
__device__ void add_across_rows(Floats<>& values) {
  __shared__ Floats<> shared[kBackwardThreads];
  if (blockDim.y == 1) return;
  __syncthreads();
  shared[threadIdx.y * blockDim.x + threadIdx.x] = values;
  __syncthreads();
  for (unsigned y = 1; y < blockDim.y && threadIdx.y == 0; ++y) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] += shared[y * blockDim.x + threadIdx.x][i];
  }
}

template <class T, int Packs>
__global__ void __launch_bounds__(kMaxThreads, Packs == 1 ? 2 : 1) backward_kernel(RmsNormBackwardArgs a) {
  Pack<T> weight[Packs];
  Floats<> grad_weight[Packs] = {};
#pragma unroll
  for (int p = 0; p < Packs; ++p)
    weight[p] = load(static_cast<const T*>(a.weight) + column_of(p), a.width - column_of(p));

  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < a.rows; first += int64_t{gridDim.x} * blockDim.y) {
    const int64_t row = first + threadIdx.y;
    const int width = row < a.rows ? a.width : 0;
    const int64_t start = row * a.width;
    const float inverse_rms = row < a.rows ? a.inverse_rms[row] : 0;
    Pack<T> x[Packs];
    Pack<T> grad[Packs];
    Pack<T> grad_sum[Packs];
    float projection = 0;
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      const int column = column_of(p);
      x[p] = load(static_cast<const T*>(a.sum) + start + column, width - column);
      grad[p] = load(static_cast<const T*>(a.grad_normed) + start + column, width - column);
      grad_sum[p] =
          load(static_cast<const T*>(a.grad_sum) + start + column, a.grad_sum != nullptr ? width - column : 0);
      if (const int64_t step = int64_t{gridDim.x} * blockDim.y; row + step < a.rows && column < width) {
        for (const void* input : {a.sum, a.grad_normed, a.grad_sum}) {
          if (input != nullptr) prefetch_to_l2(static_cast<const T*>(input) + start + step * a.width + column);
        }
      }
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float product = grad[p][i] * x[p][i] * inverse_rms;
        grad_weight[p][i] += product;
        projection += product * (a.offset + weight[p][i]);
      }
    }
    projection = reduce_row(projection) * inverse_rms / static_cast<float>(a.width);
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      Floats<> result;
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        result[i] = grad_sum[p][i] + inverse_rms * (grad[p][i] * (a.offset + weight[p][i]) - x[p][i] * projection);
      }
      store(static_cast<T*>(a.grad_input) + start + column_of(p), result, width - column_of(p));
    }
  }
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    add_across_rows(grad_weight[p]);
    float* partial = a.weight_partials + int64_t{blockIdx.x} * a.width + column_of(p);
    if (threadIdx.y == 0) store(partial, grad_weight[p], a.width - column_of(p));
  }
}

/// Calls function<T, Packs>(threads) with the fewest packs per thread that cover a row.
template <class Function>
void dispatch_width(Dtype dtype, int width, unsigned most_threads, const Function& function) {
  dispatch(dtype, [&]<class T>() {
    const auto threads = [&](int packs) {
      const auto across = static_cast<unsigned>(round_up(ceil_div(width, int64_t{packs} * kPack), kWarp));
      return dim3(across, std::max(1U, most_threads / across));
    };
    if (width <= kMaxThreads * kPack) return function.template operator()<T, 1>(threads(1));
    if (width <= 2 * kMaxThreads * kPack) return function.template operator()<T, 2>(threads(2));
    return function.template operator()<T, 4>(threads(4));
  });
}

}  // namespace

void launch_rms_norm(const RmsNormArgs& args, Stream stream) {
  dispatch_width(args.dtype, args.width, kForwardThreads, [&]<class T, int Packs>(dim3 threads) {
    launch(args.range != nullptr ? forward_kernel<T, Packs, true> : forward_kernel<T, Packs, false>,
           {static_cast<unsigned>(ceil_div(args.rows, threads.y)), threads}, stream, args);
  });
}

void launch_rms_norm_backward(const RmsNormBackwardArgs& args, Stream stream) {
  dispatch_width(args.dtype, args.width, kBackwardThreads, [&]<class T, int Packs>(dim3 threads) {
    launch(backward_kernel<T, Packs>, {static_cast<unsigned>(args.blocks), threads}, stream, args);
  });
}

}  // namespace rhea::kernels
