#include "rhea/kernels/multi_tensor/launcher.cuh"

namespace rhea::kernels {
namespace {

template <class In, class Out>
struct Scale {
  using Slot = ScaleSlot;
  Factor scale;
  int32_t* flag;

  __device__ void operator()(const Slot& slot, const Chunk& chunk) const {
    ChunkPacks<In> packs;
    chunk.load_all(slot.in, packs);
    const float factor = scale.get();
    bool finite = true;  // A non-finite input or scale always gives a non-finite result.
#pragma unroll
    for (int p = 0; p < kChunkPacks; ++p) {
      Floats<kChunkPack> products;
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) products[i] = packs[p][i] * factor;
      const auto result = Pack<Out, kChunkPack>::rounded(products);
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) finite = finite && isfinite(result[i]);
      store(static_cast<Out*>(slot.out) + chunk.pack_index(p), result, chunk.end - chunk.pack_index(p));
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
    ChunkPacks<T> packs;
    chunk.load_all(slot.in, packs);
    const float factor = scale.get();
    float sum = 0;
#pragma unroll
    for (const auto& pack : packs) {
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) sum += (pack[i] * factor) * (pack[i] * factor);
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
