// blockIdx.y picks queries, keys or values. A run of `lanes` lanes holds one head; each lane holds two packs, which
// make up whole pairs of channels. The first lanes take the rotated channels, and the others the rest.
#include <bit>

#include "rhea/kernels/float8/quantizer.cuh"
#include "rhea/kernels/rope/launch.h"

namespace rhea::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kValues = 2;

struct Halves {
  Floats<> low, high;
};

__host__ __device__ int lanes_for(int channels) { return (channels / 2 + kPack - 1) / kPack; }

template <class T>
__device__ Halves read_packs(const T* first, int first_count, const T* second, int second_count) {
  const auto low = load(first, first_count);
  const auto high = load(second, second_count);
  Halves result;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    result.low[i] = low[i];
    result.high[i] = high[i];
  }
  return result;
}

struct Lane {
  bool rotates;
  int first_pair;
  int low, high, low_count, high_count;  // Where its packs start in a head, and how many channels may follow.

  __device__ Lane(const RopeArgs& a, int index) : rotates(index < lanes_for(a.rotated)) {
    const int start = rotates ? 0 : a.rotated;
    const int end = rotates ? a.rotated : a.size;
    const int pairs = (end - start) / 2;
    first_pair = (rotates ? index : index - lanes_for(a.rotated)) * kPack;
    low = start + (a.neighbours ? 2 : 1) * first_pair;
    high = low + (a.neighbours ? kPack : pairs);
    low_count = a.neighbours ? end - low : pairs - first_pair;
    high_count = end - high;
  }

  template <class T>
  __device__ Halves read(const T* head, bool live = true) const {
    return read_packs(head + low, live ? low_count : 0, head + high, live ? high_count : 0);
  }

  template <class T>
  __device__ void prefetch(const T* head) const {
    if (low_count > 0) prefetch_to_l2(head + low);
    if (high_count > 0) prefetch_to_l2(head + high);
  }

  template <class T>
  __device__ void write(T* head, const Halves& x, bool live = true) const {
    store(head + low, x.low, live ? low_count : 0);
    store(head + high, x.high, live ? high_count : 0);
  }

  __device__ void write_codes(uint8_t* head, const Halves& x, Quantizer<>& quantize) const {
    if (low_count > 0) *reinterpret_cast<uint2*>(head + low) = quantize(x.low);
    if (low_count > 0) *reinterpret_cast<uint2*>(head + high) = quantize(x.high);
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
    const unsigned position = a.positions != nullptr && live ? a.positions[token] : token % a.length;
    angles = a.table + int64_t{min(position, a.table_rows - 1U)} * a.rotated;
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

__device__ Halves rotate(const RopeArgs& a, const Lane& lane, const Head& head, Halves x, float direction) {
  if (!lane.rotates) return x;
  const float* cosines = head.angles + lane.first_pair;
  const int count = a.rotated / 2 - lane.first_pair;
  const Halves angles = read_packs(cosines, count, cosines + a.rotated / 2, count);
  const auto turn = [&](float& first, float& second, int pair) {
    const float cosine = angles.low[pair];
    const float sine = direction * angles.high[pair];
    const float turned = first * cosine - second * sine;
    second = second * cosine + first * sine;
    first = turned;
  };
  if (a.neighbours) {
#pragma unroll
    for (int i = 0; i < kPack; i += 2) {
      turn(x.low[i], x.low[i + 1], i / 2);
      turn(x.high[i], x.high[i + 1], (kPack + i) / 2);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPack; ++i) turn(x.low[i], x.high[i], i);
  }
  return x;
}

template <class T, bool Norm>
__global__ void __launch_bounds__(kThreads) forward_kernel(RopeArgs a, int lanes) {
  const unsigned first = blockIdx.x * (kThreads / lanes);
  if (first >= head_count(a)) return;
  const Lane lane(a, static_cast<int>(threadIdx.x % lanes));
  const Head head(a, first + threadIdx.x / lanes);
  Halves x = lane.read(static_cast<const T*>(a.qkv) + head.fused_offset, head.live);
  if (blockIdx.y != kValues) {
    if constexpr (Norm) {
      const float inverse_rms = rsqrtf(mean_product(x, x, lanes, a.size) + a.eps);
      const Halves weight = lane.read(static_cast<const T*>(a.norm_weight) + size_t{blockIdx.y} * a.size);
      x = combine(x, weight, [&](float value, float w) { return value * inverse_rms * (a.norm_offset + w); });
    }
    x = rotate(a, lane, head, x, 1);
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
  lane.write(a.weight_partials + (2 * blockIdx.x + blockIdx.y) * a.size, total);
}

template <class T, bool Norm, bool ToFloat8 = false>
__global__ void __launch_bounds__(kThreads) backward_kernel(const __grid_constant__ RopeArgs a, int lanes) {
  const Lane lane(a, static_cast<int>(threadIdx.x % lanes));
  const unsigned per_block = kThreads / lanes;
  Halves grad_weight{};
  Quantizer quantizer(ToFloat8 ? a.range : nullptr);
  for (unsigned first = blockIdx.x * per_block; first < head_count(a); first += gridDim.x * per_block) {
    const Head head(a, first + threadIdx.x / lanes);
    Halves grad = lane.read(static_cast<const T*>(a.grads[blockIdx.y]) + head.own_offset, head.live);
    if constexpr (Norm) {  // Its few blocks each take many heads.
      const Head next(a, first + gridDim.x * per_block + threadIdx.x / lanes);
      if (next.live) lane.prefetch(static_cast<const T*>(a.grads[blockIdx.y]) + next.own_offset);
      if (next.live && blockIdx.y != kValues) lane.prefetch(static_cast<const T*>(a.qkv) + next.fused_offset);
    }
    if (blockIdx.y != kValues) {
      grad = rotate(a, lane, head, grad, -1);
      if constexpr (Norm) {
        const Halves x = lane.read(static_cast<const T*>(a.qkv) + head.fused_offset, head.live);
        const Halves weight = lane.read(static_cast<const T*>(a.norm_weight) + size_t{blockIdx.y} * a.size);
        const float mean_square = mean_product(x, x, lanes, a.size);
        const float inverse_rms = head.live ? rsqrtf(mean_square + a.eps) : 0;
        grad_weight =
            combine(grad_weight, combine(grad, x, [=](float g, float v) { return g * v * inverse_rms; }), Sum{});
        grad = combine(grad, weight, [&](float g, float w) { return g * (a.norm_offset + w) * inverse_rms; });
        const float projection = mean_product(grad, x, lanes, a.size) * inverse_rms * inverse_rms;
        grad = combine(grad, x, [=](float g, float v) { return g - v * projection; });
      }
    }
    if constexpr (ToFloat8) {
      if (head.live) lane.write_codes(static_cast<uint8_t*>(a.out) + head.fused_offset, grad, quantizer);
    } else {
      lane.write(static_cast<T*>(a.out) + head.fused_offset, grad, head.live);
    }
  }
  if constexpr (ToFloat8) quantizer.report();
  if (Norm && blockIdx.y != kValues) write_partial(a, lane, lanes, grad_weight);
}

int lanes_per_head(const RopeArgs& a) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(lanes_for(a.rotated) + lanes_for(a.size - a.rotated))));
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
  if (args.range != nullptr) {
    return launch(norm ? backward_kernel<__nv_bfloat16, true, true> : backward_kernel<__nv_bfloat16, false, true>, grid,
                  stream, args, lanes_per_head(args));
  }
  dispatch(args.dtype, [&]<class T>() {
    launch(norm ? backward_kernel<T, true> : backward_kernel<T, false>, grid, stream, args, lanes_per_head(args));
  });
}

}  // namespace rhea::kernels
