#include "rhea/kernels/compact/launch.h"
#include "rhea/kernels/compact/packs.cuh"

namespace rhea::kernels {
namespace {

struct ConvertOp {
  using Slot = ConvertSlot;
  bool adds;
  Factor step;

  __device__ void operator()(const Slot& slot, const auto& chunk) const {
    const StoredChunk terms(slot.from, chunk);
    const StoredChunk sums = adds ? StoredChunk(slot.to, chunk) : terms;
    const Rounder round(step.get());
#pragma unroll
    for (int p = 0; p < kChunkPacks; ++p) {
      Floats<kChunkPack> values = terms.packs[p].decode(slot.from.storage);
      if (adds) {
        const Floats<kChunkPack> before = sums.packs[p].decode(slot.to.storage);
#pragma unroll
        for (int i = 0; i < kChunkPack; ++i) values[i] += before[i];
      }
      store(slot.to, chunk.pack_index(p), chunk.left(p), values, round);
    }
  }
};

}  // namespace

void launch_convert(std::span<const ConvertSlot> slots, bool adds, Factor step, Stream stream) {
  launch_multi_tensor(ConvertOp{adds, step}, slots, stream);
}

}  // namespace rhea::kernels
