#include "rhea/kernels/multi_tensor/launcher.cuh"

namespace rhea::kernels {
namespace {

constexpr int kWidth = 4;
constexpr int kPacksPerThread = kChunkSize / (int64_t{kChunkThreads} * kWidth);

__device__ int64_t pack_index(const Chunk& chunk, int pack) {
  return chunk.begin + (int64_t{pack} * kChunkThreads + threadIdx.x) * kWidth;
}

/// Starts all of this thread's loads before any is used.
template <class T>
__device__ void load_chunk(const void* data, const Chunk& chunk, Pack<T, kWidth> (&packs)[kPacksPerThread]) {
#pragma unroll
  for (int p = 0; p < kPacksPerThread; ++p) {
    const int64_t index = pack_index(chunk, p);
    packs[p] = load<kWidth>(static_cast<const T*>(data) + index, chunk.end - index);
  }
}

template <class In, class Out>
struct Scale {
  using Slot = ScaleSlot;
  Factor scale;
  int32_t* flag;

  __device__ void operator()(const Slot& slot, const Chunk& chunk) const {
    Pack<In, kWidth> packs[kPacksPerThread];
    load_chunk(slot.in, chunk, packs);
    const float factor = scale.get();
    bool finite = true;  // A non-finite input or scale always gives a non-finite result.
#pragma unroll
    for (int p = 0; p < kPacksPerThread; ++p) {
      Floats<kWidth> products;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) products[i] = packs[p][i] * factor;
      const auto result = Pack<Out, kWidth>::rounded(products);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) finite = finite && isfinite(result[i]);
      store(static_cast<Out*>(slot.out) + pack_index(chunk, p), result, chunk.end - pack_index(chunk, p));
    }
    if (!finite) *flag = 1;
  }
};

template <class T>
struct Squares {
  using Slot = SquaresSlot;
  Factor scale;
  float* partials;

  __device__ void operator()(const Slot& slot, const Chunk& chunk) const {
    Pack<T, kWidth> packs[kPacksPerThread];
    load_chunk(slot.in, chunk, packs);
    const float factor = scale.get();
    float sum = 0;
#pragma unroll
    for (const auto& pack : packs) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sum += (pack[i] * factor) * (pack[i] * factor);
    }
    sum = reduce_row(sum);
    if (threadIdx.x == 0) partials[chunk.number] = sum;
  }
};

}  // namespace

void launch_scale(std::span<const ScaleSlot> slots, Dtype in, Dtype out, Factor scale, int32_t* flag, Stream stream) {
  dispatch(in, [&]<class In>() {
    dispatch(out, [&]<class Out>() { launch_multi_tensor(Scale<In, Out>{scale, flag}, slots, stream); });
  });
}

void launch_squares(std::span<const SquaresSlot> slots, Dtype dtype, Factor scale, float* partials, Stream stream) {
  dispatch(dtype, [&]<class T>() { launch_multi_tensor(Squares<T>{scale, partials}, slots, stream); });
}

}  // namespace rhea::kernels
