#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/embedding/launch.h"

namespace rhea::kernels {
namespace {

constexpr int kGradPack = 4;       // 16 bytes of the fp32 gradient.
constexpr int kLoadsInFlight = 8;  // A frequent token's thousands of rows are summed by the same threads.

template <class T>
__global__ void forward_kernel(EmbeddingArgs a) {
  const int64_t packs = ceil_div(a.width, kPack);
  const int64_t token = global_thread() / packs;
  if (token >= a.tokens) return;
  const int64_t column = (global_thread() - token * packs) * kPack;
  const int64_t row = a.ids[token] - a.first_id;
  const bool here = row >= 0 && row < a.rows;
  const auto pack = load(static_cast<const T*>(a.table) + row * a.width + column, here ? a.width - column : 0);
  store(static_cast<T*>(a.out) + token * a.width + column, pack, a.width - column);
}

/// Covers every row of the table, so that unused rows are zeroed without a pass of their own.
template <class T>
__global__ void backward_kernel(EmbeddingBackwardArgs a) {
  const int64_t packs = ceil_div(a.width, kGradPack);
  const int64_t row = global_thread() / packs;
  if (row >= a.rows) return;
  const int64_t column = (global_thread() - row * packs) * kGradPack;
  const int64_t left = a.width - column;
  const int64_t begin = a.starts[row];
  const int64_t end = a.starts[row + 1];
  if (a.accumulate && begin == end) return;

  float* target = a.grad_table + row * a.width + column;
  const auto before = load<kGradPack>(target, a.accumulate ? left : 0);
  Floats<kGradPack> sum{before[0], before[1], before[2], before[3]};
  for (int64_t first = begin; first < end; first += kLoadsInFlight) {
    int64_t tokens[kLoadsInFlight];
    Pack<T, kGradPack> grads[kLoadsInFlight];
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) tokens[j] = first + j < end ? a.order[first + j] : -1;
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      grads[j] =
          load<kGradPack>(static_cast<const T*>(a.grad) + tokens[j] * a.width + column, tokens[j] < 0 ? 0 : left);
    }
#pragma unroll
    for (const auto& grad : grads) {
#pragma unroll
      for (int i = 0; i < kGradPack; ++i) sum[i] += grad[i];
    }
  }
  store(target, sum, left);
}

}  // namespace

void launch_embedding(const EmbeddingArgs& args, Stream stream) {
  dispatch(args.dtype, [&]<class T>() {
    launch(forward_kernel<T>, flat_grid(args.tokens * ceil_div(args.width, kPack)), stream, args);
  });
}

void launch_embedding_backward(const EmbeddingBackwardArgs& args, Stream stream) {
  dispatch(args.dtype, [&]<class T>() {
    launch(backward_kernel<T>, flat_grid(args.rows * ceil_div(args.width, kGradPack)), stream, args);
  });
}

}  // namespace rhea::kernels
