#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/random/launch.h"

namespace rhea::kernels {
namespace {

__global__ void random_kernel(const __grid_constant__ RandomArgs args) {
  if (global_thread() < args.count) args.fill(global_thread());
}

// A thread takes a few neighbouring columns, which share the row's key.
constexpr int kColumns = 8;

template <class T>
__global__ void row_draw_kernel(const __grid_constant__ RowDrawArgs args) {
  const int64_t threads_per_row = ceil_div(args.width, kColumns);
  const int64_t row = global_thread() / threads_per_row;
  if (row >= args.rows) return;
  const int64_t first = global_thread() % threads_per_row * kColumns;
  const int count = args.width - first < kColumns ? static_cast<int>(args.width - first) : kColumns;
  const T* x = static_cast<const T*>(args.x);
  const int64_t start = row * args.width + first;
  float values[kColumns];
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    values[i] = args.draw(row, first + i);
    if (x != nullptr && i < count)
      values[i] = values[i] < args.rate ? 0 : static_cast<float>(x[start + i]) * (1 / (1 - args.rate));
  }
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    if (i < count) static_cast<T*>(args.out)[start + i] = static_cast<T>(values[i]);
  }
}

}  // namespace

void launch_row_draws(const RowDrawArgs& args, Stream stream) {
  dispatch(args.dtype, [&]<class T>() {
    launch(row_draw_kernel<T>, flat_grid(args.rows * ceil_div(args.width, kColumns)), stream, args);
  });
}

void launch_random(const RandomArgs& args, Stream stream) {
  launch(random_kernel, flat_grid(args.count), stream, args);
}

}  // namespace rhea::kernels
