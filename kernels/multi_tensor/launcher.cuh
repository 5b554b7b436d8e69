// The launcher that every multi-tensor kernel shares. It cuts a list of tensors into chunks and gives one to each
// block.
//
// An Op has a type Slot (one tensor's pointers, and its `size`) and `__device__ void operator()(const Slot&, Chunk)`.
// If the Slot has is_aligned(), that operator must take a WholeChunk too.
//
// The list travels in the kernel's arguments, so a launch copies nothing to the device and can be captured.
#pragma once

#include <algorithm>
#include <span>

#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/multi_tensor/launch.h"

namespace rhea::kernels {

constexpr int kChunkThreads = 256;

constexpr int kChunkPack = 4;  // 16 bytes of fp32.
constexpr int kChunkPacks = kChunkSize / (kChunkThreads * kChunkPack);

/// One thread's share of a chunk.
template <class T>
using ChunkPacks = Pack<T, kChunkPack>[kChunkPacks];

/// Left is what load() and store() get for their bounds.
template <class Left>
struct BasicChunk {
  int64_t begin, end;  ///< Elements of the slot's tensor.
  int64_t number;      ///< Counted over the whole list.

  __device__ int64_t pack_index(int pack) const { return begin + (pack * kChunkThreads + threadIdx.x) * kChunkPack; }

  __device__ Left left(int pack) const {
    if constexpr (std::is_same_v<Left, Plenty>) {
      return {};
    } else {
      return end - pack_index(pack);
    }
  }

  /// Starts all of this thread's loads before any is used.
  template <class T>
  __device__ void load_all(const void* data, ChunkPacks<T>& packs) const {
#pragma unroll
    for (int p = 0; p < kChunkPacks; ++p)
      packs[p] = load<kChunkPack>(static_cast<const T*>(data) + pack_index(p), left(p));
  }
};

using Chunk = BasicChunk<int64_t>;

/// It needs no checks of bounds and alignment. With a byte or two for each number, those would cost more than the
/// bytes.
using WholeChunk = BasicChunk<Plenty>;

template <class Slot>
concept KnowsAlignment = requires(Slot slot) { slot.is_aligned(); };

template <class Slot>
struct SlotTable {
  static constexpr int kCapacity = 128;
  Slot slots[kCapacity];
  uint32_t first_block[kCapacity];
  bool is_aligned[kCapacity];
  int count;
  int64_t first_chunk;
};

template <class Op>
__global__ void __launch_bounds__(kChunkThreads)
    multi_tensor_kernel(const __grid_constant__ SlotTable<typename Op::Slot> table, const __grid_constant__ Op op) {
  int low = 0;
  for (int high = table.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (table.first_block[middle] <= blockIdx.x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const auto& slot = table.slots[low];
  const int64_t begin = (blockIdx.x - table.first_block[low]) * kChunkSize;
  const int64_t number = table.first_chunk + blockIdx.x;
  if constexpr (KnowsAlignment<typename Op::Slot>) {
    if (table.is_aligned[low] && begin + kChunkSize <= slot.size)
      return op(slot, WholeChunk{begin, begin + kChunkSize, number});
  }
  op(slot, Chunk{begin, std::min(begin + kChunkSize, slot.size), number});
}

template <class Op>
void launch_multi_tensor(const Op& op, std::span<const typename Op::Slot> slots, Stream stream) {
  SlotTable<typename Op::Slot> table{};
  for (size_t next = 0; next < slots.size();) {
    uint32_t blocks = 0;
    for (table.count = 0; table.count < table.kCapacity && next < slots.size(); ++table.count, ++next) {
      table.slots[table.count] = slots[next];
      if constexpr (KnowsAlignment<typename Op::Slot>) table.is_aligned[table.count] = slots[next].is_aligned();
      table.first_block[table.count] = blocks;  // An empty tensor shares its successor's, and the search passes it.
      blocks += ceil_div(slots[next].size, kChunkSize);
    }
    launch(multi_tensor_kernel<Op>, {blocks, kChunkThreads}, stream, table, op);
    table.first_chunk += blocks;
  }
}

}  // namespace rhea::kernels
