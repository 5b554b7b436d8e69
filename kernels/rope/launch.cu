// blockIdx.y picks queries, keys or values. A run of `lanes` lanes holds one head; each lane holds one pack of its
// first half and the matching pack of its second half.
#include <bit>

#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/rope/launch.h"

namespace rhea::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kValues = 2;

struct Halves {
  Floats<> low, high;
};

struct Lane {
  int half, column;

  template <class T>
  __device__ Halves read(const T* head, bool live = true) const {
    const int left = live ? half - column : 0;
    const auto low = load(head + column, left);
    const auto high = load(head + half + column, left);
    Halves result;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      result.low[i] = low[i];
      result.high[i] = high[i];
    }
    return result;
  }

  template <class T>
  __device__ void write(T* head, const Halves& x, bool live = true) const {
    store(head + column, x.low, live ? half - column : 0);
    store(head + half + column, x.high, live ? half - column : 0);
  }
};

/// Locates head number `index` of this block's kind, counted over all tokens.
struct Head {
  bool live;
  int64_t fused_offset, own_offset;
  const float* angles;

  __device__ Head(const RopeArgs& a, unsigned index) {
    const unsigned count = blockIdx.y == 0 ? a.heads : a.kv_heads;
    const unsigned first = blockIdx.y == 0 ? 0 : a.heads + (blockIdx.y - 1) * a.kv_heads;
    const unsigned token = index / count;
    live = token < static_cast<unsigned>(a.tokens);
    fused_offset = (int64_t{token} * (a.heads + 2 * a.kv_heads) + first + index % count) * a.size;
    own_offset = int64_t{index} * a.size;
    angles = a.table + int64_t{token % a.length} * a.size;
  }
};

__device__ unsigned head_count(const RopeArgs& a) { return a.tokens * (blockIdx.y == 0 ? a.heads : a.kv_heads); }

template <class Function>
__device__ Halves combine(const Halves& a, const Halves& b, Function function) {
  Halves result;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    result.low[i] = function(a.low[i], b.low[i]);
    result.high[i] = function(a.high[i], b.high[i]);
  }
  return result;
}

__device__ float mean_product(const Halves& a, const Halves& b, int lanes, int size) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum += a.low[i] * b.low[i] + a.high[i] * b.high[i];
  return reduce_lanes(sum, lanes) / static_cast<float>(size);
}

__device__ Halves rotate(const Halves& x, const Halves& angles, float direction) {
  Halves result;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const float cosine = angles.low[i];
    const float sine = direction * angles.high[i];
    result.low[i] = x.low[i] * cosine - x.high[i] * sine;
    result.high[i] = x.high[i] * cosine + x.low[i] * sine;
  }
  return result;
}

template <class T, bool Norm>
__global__ void __launch_bounds__(kThreads) forward_kernel(RopeArgs a, int lanes) {
  const unsigned first = blockIdx.x * (kThreads / lanes);
  if (first >= head_count(a)) return;
  const Lane lane{a.size / 2, static_cast<int>(threadIdx.x % lanes) * kPack};
  const Head head(a, first + threadIdx.x / lanes);
  Halves x = lane.read(static_cast<const T*>(a.qkv) + head.fused_offset, head.live);
  if (blockIdx.y != kValues) {
    if constexpr (Norm) {
      const float inverse_rms = rsqrtf(mean_product(x, x, lanes, a.size) + a.eps);
      const Halves weight = lane.read(static_cast<const T*>(a.norm_weight) + size_t{blockIdx.y} * a.size);
      x = combine(x, weight, [=](float value, float gain) { return value * inverse_rms * gain; });
    }
    x = rotate(x, lane.read(head.angles), 1);
  }
  lane.write(static_cast<T*>(a.out) + head.fused_offset, x, head.live);
}

/// Adds the lanes' shares of the norm weight's gradient over the block, in a fixed order.
__device__ void write_partial(const RopeArgs& a, const Lane& lane, int lanes, const Halves& share) {
  __shared__ Halves shares[kThreads];
  shares[threadIdx.x] = share;
  __syncthreads();
  if (threadIdx.x >= static_cast<unsigned>(lanes)) return;
  Halves total = share;
  for (unsigned t = threadIdx.x + lanes; t < kThreads; t += lanes) total = combine(total, shares[t], Sum{});
  lane.write(a.weight_partials + (int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * a.size, total);
}

template <class T, bool Norm>
__global__ void __launch_bounds__(kThreads) backward_kernel(const __grid_constant__ RopeArgs a, int lanes) {
  const Lane lane{a.size / 2, static_cast<int>(threadIdx.x % lanes) * kPack};
  const unsigned per_block = kThreads / lanes;
  Halves grad_weight{};
  for (unsigned first = blockIdx.x * per_block; first < head_count(a); first += gridDim.x * per_block) {
    const Head head(a, first + threadIdx.x / lanes);
    Halves grad = lane.read(static_cast<const T*>(a.grads[blockIdx.y]) + head.own_offset, head.live);
    if (blockIdx.y != kValues) {
      grad = rotate(grad, lane.read(head.angles), -1);
      if constexpr (Norm) {
        const Halves x = lane.read(static_cast<const T*>(a.qkv) + head.fused_offset, head.live);
        const Halves weight = lane.read(static_cast<const T*>(a.norm_weight) + size_t{blockIdx.y} * a.size);
        const float mean_square = mean_product(x, x, lanes, a.size);
        const float inverse_rms = head.live ? rsqrtf(mean_square + a.eps) : 0;
        grad_weight =
            combine(grad_weight, combine(grad, x, [=](float g, float v) { return g * v * inverse_rms; }), Sum{});
        grad = combine(grad, weight, [=](float g, float gain) { return g * gain * inverse_rms; });
        const float projection = mean_product(grad, x, lanes, a.size) * inverse_rms * inverse_rms;
        grad = combine(grad, x, [=](float g, float v) { return g - v * projection; });
      }
    }
    lane.write(static_cast<T*>(a.out) + head.fused_offset, grad, head.live);
  }
  if (Norm && blockIdx.y != kValues) write_partial(a, lane, lanes, grad_weight);
}

int lanes_per_head(const RopeArgs& a) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(a.size / 2, kPack))));
}

unsigned query_blocks(const RopeArgs& a) { return ceil_div(int64_t{a.tokens} * a.heads * lanes_per_head(a), kThreads); }

}  // namespace

void launch_rope(const RopeArgs& args, Stream stream) {
  const Grid grid{dim3(query_blocks(args), args.out == args.qkv ? 2 : 3), kThreads};
  dispatch(args.dtype, [&]<class T>() {
    launch(args.norm_weight != nullptr ? forward_kernel<T, true> : forward_kernel<T, false>, grid, stream, args,
           lanes_per_head(args));
  });
}

void launch_rope_backward(const RopeArgs& args, Stream stream) {
  const bool norm = args.norm_weight != nullptr;
  const Grid grid{dim3(norm ? args.blocks : query_blocks(args), 3), kThreads};
  dispatch(args.dtype, [&]<class T>() {
    launch(norm ? backward_kernel<T, true> : backward_kernel<T, false>, grid, stream, args, lanes_per_head(args));
  });
}

}  // namespace rhea::kernels
