#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/slices/launch.h"

namespace rhea::kernels {
namespace {

constexpr int kLoadsInFlight = 4;
constexpr int kRowsPerThread = 8;  // Spreads the cost of reading a pack's column numbers.

template <class T>
__device__ T* row_of(const Stack& x, int64_t row) {  // Rows are counted over all matrices.
  return static_cast<T*>(x.data) + row * x.columns;
}

__device__ float term(float value, bool squares) { return squares ? value * value : fabsf(value); }

/// One warp for each row.
template <class T>
__global__ void row_sums_kernel(float* sums, Stack x, bool squares) {
  const int64_t row = global_thread() / kWarp;
  if (row >= x.count * x.rows) return;
  constexpr int kStride = kWarp * kPack;
  float sum = 0;
  for (int64_t first = threadIdx.x % kWarp * kPack; first < x.columns; first += kLoadsInFlight * kStride) {
    Pack<T> packs[kLoadsInFlight];
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j)
      packs[j] = load(row_of<T>(x, row) + first + j * kStride, x.columns - first - j * kStride);
#pragma unroll
    for (const auto& pack : packs) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) sum += term(pack[i], squares);
    }
  }
  sum = reduce_lanes(sum);
  if (threadIdx.x % kWarp == 0) sums[row] = sum;
}

constexpr int kColumnLanes = 8;
constexpr int kRowLanes = 64;

/// One block for each strip of kColumnLanes packs.
template <class T>
__global__ void column_sums_kernel(float* sums, Stack x, bool squares) {
  __shared__ Floats<> partials[kRowLanes][kColumnLanes];
  const int64_t strips = ceil_div(x.columns, kColumnLanes * kPack);
  const int64_t matrix = blockIdx.x / strips;
  const int64_t column = (blockIdx.x % strips * kColumnLanes + threadIdx.x) * kPack;
  Floats<> sum{};
  for (int64_t first = threadIdx.y; first < x.rows; first += kLoadsInFlight * kRowLanes) {
    Pack<T> packs[kLoadsInFlight];
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const int64_t row = first + j * kRowLanes;
      packs[j] = load(row_of<T>(x, matrix * x.rows + row) + column, row < x.rows ? x.columns - column : 0);
    }
#pragma unroll
    for (const auto& pack : packs) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) sum[i] += term(pack[i], squares);
    }
  }
  partials[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0) return;
  for (int y = 1; y < kRowLanes; ++y) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum[i] += partials[y][threadIdx.x][i];
  }
  store(sums + matrix * x.columns + column, sum, x.columns - column);
}

template <class In, class Out>
__global__ void scale_rows_kernel(Stack out, Stack x, const float* factors) {
  const int64_t packs = ceil_div(x.columns, kPack);
  const int64_t row = global_thread() / packs;
  if (row >= x.count * x.rows) return;
  const int64_t column = (global_thread() - row * packs) * kPack;
  const auto pack = load(row_of<In>(x, row) + column, x.columns - column);
  const float factor = factors[row];
  Floats<> scaled;
#pragma unroll
  for (int i = 0; i < kPack; ++i) scaled[i] = pack[i] * factor;
  store(row_of<Out>(out, row) + column, scaled, x.columns - column);
}

__device__ float marked(float value) { return value == 0 ? -0.0F : value; }

template <class T, bool ByRows>
__global__ void take_slices_kernel(Stack out, Stack x, const int64_t* index) {
  const int64_t packs = ceil_div(out.columns, kPack);
  const int64_t bands = ceil_div(out.rows, kRowsPerThread);
  const int64_t matrix = global_thread() / packs / bands;
  if (matrix >= out.count) return;
  const int64_t first_row = global_thread() / packs % bands * kRowsPerThread;
  const int64_t column = global_thread() % packs * kPack;
  const int64_t left = out.columns - column;
  int64_t sources[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i) sources[i] = !ByRows && i < left ? index[matrix * out.columns + column + i] : -1;

#pragma unroll 4
  for (int64_t row = first_row; row < min(first_row + kRowsPerThread, out.rows); ++row) {
    Floats<> values;
    if constexpr (ByRows) {
      const int64_t source = index[matrix * out.rows + row];
      const bool taken = source >= 0 && source < x.rows;
      const auto pack = load(row_of<T>(x, matrix * x.rows + source) + column, taken ? left : 0);
#pragma unroll
      for (int i = 0; i < kPack; ++i) values[i] = taken ? marked(pack[i]) : 0;
    } else {
      const T* from = row_of<T>(x, matrix * x.rows + row);
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        values[i] = sources[i] >= 0 && sources[i] < x.columns ? marked(static_cast<float>(from[sources[i]])) : 0;
    }
    store(row_of<T>(out, matrix * out.rows + row) + column, values, left);
  }
}

}  // namespace

void launch_slice_sums(float* sums, Stack x, bool by_rows, bool squares, Stream stream) {
  const Grid strips{static_cast<unsigned>(x.count * ceil_div(x.columns, kColumnLanes * kPack)),
                    dim3(kColumnLanes, kRowLanes)};
  dispatch(x.dtype, [&]<class T>() {
    launch(by_rows ? row_sums_kernel<T> : column_sums_kernel<T>, by_rows ? flat_grid(x.count * x.rows * kWarp) : strips,
           stream, sums, x, squares);
  });
}

void launch_scale_rows(Stack out, Stack x, const float* factors, Stream stream) {
  const Grid grid = flat_grid(x.count * x.rows * ceil_div(x.columns, kPack));
  dispatch(x.dtype, [&]<class In>() {
    dispatch(out.dtype, [&]<class Out>() { launch(scale_rows_kernel<In, Out>, grid, stream, out, x, factors); });
  });
}

void launch_take_slices(Stack out, Stack x, bool by_rows, const int64_t* index, Stream stream) {
  const Grid grid = flat_grid(out.count * ceil_div(out.rows, kRowsPerThread) * ceil_div(out.columns, kPack));
  dispatch(x.dtype, [&]<class T>() {
    launch(by_rows ? take_slices_kernel<T, true> : take_slices_kernel<T, false>, grid, stream, out, x, index);
  });
}

}  // namespace rhea::kernels
