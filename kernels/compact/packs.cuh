// A thread's loads and stores of four numbers in any Storage. A warp's 128 numbers are one block of 8-bit ones.
#pragma once

#include "rhea/kernels/compact/formats.h"
#include "rhea/kernels/multi_tensor/launcher.cuh"

namespace rhea::kernels {

static_assert(kChunkPack * kWarp == kScaleBlock && kChunkSize % kScaleBlock == 0);

__device__ inline uint64_t block_of(uint64_t index) { return index / kScaleBlock; }

/// The numbers as they lie in memory. Decoding them only on use lets several loads be in flight at once.
class StoredPack {
 public:
  StoredPack() = default;

  /// Reads min(4, left) numbers; the others are zero.
  __device__ StoredPack(const Stored& from, int64_t index, auto left) : words_{} {
    if (from.storage == Storage::kFloat32) {
      read<float>(0, from.data, index, left);
    } else if (from.storage == Storage::kInt8) {
      read<uint8_t>(0, from.data, index, left);
      if (left > 0) words_[kExtra] = static_cast<const uint16_t*>(from.extra)[block_of(index)];
    } else {
      read<uint16_t>(0, from.data, index, left);
      if (from.storage == Storage::kSplit32) read<uint16_t>(kExtra, from.extra, index, left);
      if (from.storage == Storage::kSplit24) read<uint8_t>(kExtra, from.extra, index, left);
    }
  }

  __device__ Floats<kChunkPack> decode(Storage storage) const {
    Floats<kChunkPack> values;
    if (storage == Storage::kFloat32) {
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) values[i] = __uint_as_float(words_[i]);
    } else if (storage == Storage::kInt8) {
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) values[i] = BlockScale{words_[kExtra] << 16}.decode(byte(0, i));
    } else if (storage == Storage::kBFloat16) {
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) values[i] = __uint_as_float(half(0, i) << 16);
    } else {
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) {
        const uint32_t rest = storage == Storage::kSplit24 ? byte(kExtra, i) << 8 : half(kExtra, i);
        values[i] = join_halves(half(0, i), static_cast<int16_t>(rest));
      }
    }
    return values;
  }

 private:
  static constexpr int kExtra = 2;  // The first word that Stored::extra fills.

  template <class T>
  __device__ void read(int first_word, const void* from, int64_t index, auto left) {
    const auto pack = load<kChunkPack>(static_cast<const T*>(from) + index, left);
#pragma unroll
    for (int w = 0; w < kChunkPack / pack.kPerWord; ++w) words_[first_word + w] = pack.words[w];
  }

  __device__ uint32_t byte(int word, int i) const { return words_[word] >> (8 * i) & 0xff; }
  __device__ uint32_t half(int first_word, int i) const { return words_[first_word + i / 2] >> (i % 2 * 16) & 0xffff; }

  uint32_t words_[kChunkPack];
};

/// One thread's share of a chunk, with all its loads started.
struct StoredChunk {
  StoredPack packs[kChunkPacks];

  __device__ StoredChunk(const Stored& from, const auto& chunk) {
#pragma unroll
    for (int p = 0; p < kChunkPacks; ++p) packs[p] = {from, chunk.pack_index(p), chunk.left(p)};
  }
};

/// Writes the low bits of each of `numbers` as a T.
template <class T>
__device__ void store_bits(void* to, int64_t index, const uint32_t (&numbers)[kChunkPack], auto left) {
  Pack<T, kChunkPack> pack{};
#pragma unroll
  for (int i = 0; i < kChunkPack; ++i)
    pack.words[i / pack.kPerWord] |= uint32_t{static_cast<T>(numbers[i])} << (i % pack.kPerWord * pack.kBits);
  store(static_cast<T*>(to) + index, pack, left);
}

template <Storage kStorage>
__device__ void store_as(const Stored& to, int64_t index, auto left, Floats<kChunkPack>& values, Rounder round) {
  uint32_t bits[kChunkPack];
#pragma unroll
  for (int i = 0; i < kChunkPack; ++i) bits[i] = i < left ? round(values[i], dropped_bits(kStorage)) : 0;

  if constexpr (kStorage == Storage::kInt8) {
    BlockScale scale;
#pragma unroll
    for (const uint32_t number : bits) scale.include(number);
    const float largest = reduce_lanes(__uint_as_float(scale.bits & kExponentBits), kWarp, Max{});
    scale.bits = __float_as_uint(largest) | (__any_sync(~0U, scale.bits >= kSignBit) ? kSignBit : 0);
#pragma unroll
    for (uint32_t& number : bits) number = scale.encode(number);
    if (lane_of_warp() == 0 && left > 0) static_cast<uint16_t*>(to.extra)[block_of(index)] = scale.bits >> 16;
    store_bits<uint8_t>(to.data, index, bits, left);
  } else {
    uint32_t highs[kChunkPack];
#pragma unroll
    for (int i = 0; i < kChunkPack; ++i) {
      highs[i] = kStorage == Storage::kBFloat16 ? bits[i] >> 16 : high_half(bits[i]);
      values[i] = __uint_as_float(highs[i] << 16);
      if (kStorage == Storage::kSplit24) bits[i] >>= 8;
    }
    store_bits<uint16_t>(to.data, index, highs, left);
    if (kStorage == Storage::kSplit32) store_bits<uint16_t>(to.extra, index, bits, left);
    if (kStorage == Storage::kSplit24) store_bits<uint8_t>(to.extra, index, bits, left);
  }
}

/// Rounds and writes min(4, left) numbers. The whole warp must call it. Where `to.data` is bf16, `values` become those
/// bf16 numbers.
__device__ void store(const Stored& to, int64_t index, auto left, Floats<kChunkPack>& values, Rounder round) {
  using enum Storage;
  if (to.storage == kFloat32) return store(static_cast<float*>(to.data) + index, values, left);
  if (to.storage == kInt8) return store_as<kInt8>(to, index, left, values, round);
  if (to.storage == kBFloat16) return store_as<kBFloat16>(to, index, left, values, round);
  if (to.storage == kSplit24) return store_as<kSplit24>(to, index, left, values, round);
  store_as<kSplit32>(to, index, left, values, round);
}

}  // namespace rhea::kernels
