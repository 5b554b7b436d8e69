#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/routing/launch.h"

namespace rhea::kernels {
namespace {

constexpr int kLoadsInFlight = 4;

template <class T>
__global__ void sum_rows_kernel(SumRowsArgs a) {
  const int64_t packs = ceil_div(a.width, kPack);
  const int64_t token = global_thread() / packs;
  if (token >= a.tokens) return;
  const int64_t column = (global_thread() - token * packs) * kPack;
  Floats<> sum{};
  for (int64_t first = 0; first < a.terms; first += kLoadsInFlight) {
    int64_t rows[kLoadsInFlight];
    Pack<T> terms[kLoadsInFlight];
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) rows[j] = first + j < a.terms ? a.index[token * a.terms + first + j] : -1;
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const bool present = rows[j] >= 0 && rows[j] < a.row_count;
      terms[j] = load(static_cast<const T*>(a.rows) + rows[j] * a.width + column, present ? a.width - column : 0);
    }
#pragma unroll
    for (const auto& term : terms) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) sum[i] += term[i];
    }
  }
  store(static_cast<T*>(a.out) + token * a.width + column, sum, a.width - column);
}

}  // namespace

void launch_sum_rows(const SumRowsArgs& args, Stream stream) {
  dispatch(args.dtype, [&]<class T>() {
    launch(sum_rows_kernel<T>, flat_grid(args.tokens * ceil_div(args.width, kPack)), stream, args);
  });
}

}  // namespace rhea::kernels
