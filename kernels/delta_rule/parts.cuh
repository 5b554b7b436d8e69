// What the rule's three kernels share. `Ops` is HopperOps or AmpereOps.
#pragma once

#include "rhea/kernels/common/tiles.cuh"
#include "rhea/kernels/delta_rule/launch.h"

namespace rhea::kernels::delta {

using namespace hopper;

using Bf16 = __nv_bfloat16;
using Square = Tile<kDeltaChunk, kBox>;         // Tokens x tokens, or tokens x a slice of values.
using KeyTile = Tile<kDeltaChunk, kDeltaKeys>;  // Tokens x key channels, or a DeltaState.
static_assert(kDeltaChunk == kBox && kDeltaSlice == kBox && KeyTile::kBytes == sizeof(DeltaState));

// A thread's sums of each.
constexpr int kSquareSums = kBox / 2, kKeySums = kDeltaKeys / 2;

/// Room for DeltaRows, such that a tile can follow.
constexpr uint32_t kRowsBytes = round_up(sizeof(DeltaRows), 1024);

/// 2 to this power is 0 in fp32. It stands for any stronger decay, and for the start of a document. A bound keeps the
/// running sums small enough for their differences to be precise.
constexpr float kErased = -150;

template <class Ops>
struct Params {
  typename Ops::Heads q, k, v, out, grad_out, grad_q, grad_k, grad_v;
  DeltaRuleBackwardArgs args;
  int stages;  // Of the ring in shared memory that a kernel loads ahead into.
};

/// One value head's chunk.
struct Chunk {
  int batch, number, head;

  __device__ int64_t index(const DeltaRuleArgs& a) const {
    return (int64_t{batch} * a.chunks + number) * a.v.heads + head;
  }
  __device__ HeadsPlace keys(const DeltaRuleArgs& a) const {
    return {batch, number * kDeltaChunk, head / (a.v.heads / a.k.heads), 0};
  }
  __device__ HeadsPlace values(int slice) const { return {batch, number * kDeltaChunk, head, slice * kDeltaSlice}; }

  /// In g and beta, or -1 beyond the sequence.
  __device__ int64_t token_index(const DeltaRuleArgs& a, int row) const {
    const int token = number * kDeltaChunk + row;
    return token < a.v.length ? (int64_t{batch} * a.v.length + token) * a.v.heads + head : -1;
  }
};

/// The sum over the lanes before this one.
__device__ inline float sum_before(float value) {
  for (int step = 1; step < kWarp; step *= 2) {
    const float earlier = __shfl_up_sync(~0U, value, step);
    if (lane_of_warp() >= step) value += earlier;
  }
  value = __shfl_up_sync(~0U, value, 1);
  return lane_of_warp() == 0 ? 0 : value;
}

/// Of a vector in shared memory, the number for the column of sum i.
__device__ inline float at_column(const float (&vector)[kDeltaChunk], int i) {
  const float2 pair = *reinterpret_cast<const float2*>(vector + column_of_sum(i - i % 2));
  return i % 2 == 0 ? pair.x : pair.y;
}

__device__ inline float dot(uint32_t first, uint32_t second) {
  const auto a = shared_at<Pack<Bf16>>(first), b = shared_at<Pack<Bf16>>(second);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum += a[i] * b[i];
  return sum;
}

}  // namespace rhea::kernels::delta
