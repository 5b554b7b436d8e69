// How master weights and optimizer state are kept in fewer bytes than fp32. The CPU and the kernels share this code.
//
// A split number is its nearest bf16 number, which the model computes with, and a signed rest in the low bits:
//
//   the fp32 bits = (the bf16 bits << 16) + rest
//
// A rest of 16 bits gives back every fp32 number, and one of 8 bits keeps 15 of its 23 mantissa bits.
//
// An 8-bit number is a small float with 3 mantissa bits. Its exponent counts down from the largest in its block of 128:
//
//   a block with a negative number   a sign and 4 exponent bits; what lies 2^16 below the largest becomes zero
//   any other block                  5 exponent bits; what lies 2^32 below the largest is raised to that floor
//
// So a mean square gets twice the range of a mean, and never becomes a zero that an optimizer would divide by. Inside
// the range a number does not depend on its block, which keeps a run the same on meshes that cut the blocks otherwise.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

enum class Storage : uint8_t { kFloat32, kBFloat16, kSplit32, kSplit24, kInt8 };

constexpr int kScaleBlock = 128;  ///< The 8-bit numbers that share a scale.

/// In place of a step: round to the nearest number, and a tie away from zero.
constexpr float kToNearest = -1;

constexpr uint32_t kSignBit = 0x80000000, kExponentBits = 0x7f800000;

/// The low mantissa bits of an fp32 number that are lost.
RHEA_HOST_DEVICE constexpr int dropped_bits(Storage storage) {
  return storage == Storage::kInt8 ? 20 : storage == Storage::kBFloat16 ? 16 : storage == Storage::kSplit24 ? 8 : 0;
}

/// Stochastic rounding. The noise depends on the value and the step, and not on the value's place, so it needs no
/// knowledge of the mesh. Only the step is hashed well: that alone makes each value's noise uniform, and is done once.
class Rounder {
 public:
  RHEA_HOST_DEVICE explicit Rounder(float step) {
    if (step == kToNearest) return;
    multiplier_ = 0x9e3779b1U;
    offset_ = static_cast<uint32_t>(static_cast<int64_t>(step) + 1) * multiplier_;
    offset_ = (offset_ ^ (offset_ >> 16)) * 0x85ebca6bU;  // The multipliers of MurmurHash3's finaliser.
    offset_ = (offset_ ^ (offset_ >> 13)) * 0xc2b2ae35U;
  }

  /// The fp32 bits of one of the two nearest numbers without the `dropped` bits, chosen so that the mean is `value`.
  RHEA_HOST_DEVICE uint32_t operator()(float value, int dropped) const {
    const auto bits = std::bit_cast<uint32_t>(value);
    if (dropped == 0) return bits;
    const uint32_t noise = ((bits ^ (bits >> 16)) * multiplier_ + offset_) >> (32 - dropped);
    return (std::isnan(value) ? bits : bits + noise) >> dropped << dropped;  // A NaN's bits could carry into the sign.
  }

 private:
  uint32_t multiplier_ = 0, offset_ = 1U << 31;
};

/// The bf16 part of a split number. The rest is the low half of `bits`, read as a signed number.
RHEA_HOST_DEVICE inline uint32_t high_half(uint32_t bits) {
  return ((bits & kExponentBits) == kExponentBits ? bits : bits + 0x8000) >> 16;
}

/// A zero has no number below it, and a NaN none beside it, so their rest is ignored if it points there.
RHEA_HOST_DEVICE inline float join_halves(uint32_t high, int16_t rest) {
  const uint32_t bits = high << 16;
  const bool stays = rest < 0 && ((bits & ~kSignBit) == 0 || (bits & ~kSignBit) > kExponentBits);
  return std::bit_cast<float>(stays ? bits : bits + rest);
}

/// A block's scale, which is stored as the bf16 number +-2^e: e is the block's largest exponent, and the sign says
/// whether it has a negative number.
struct BlockScale {
  uint32_t bits = 0;  ///< As fp32.

  RHEA_HOST_DEVICE void include(uint32_t number) {
    const uint32_t sign = number > kSignBit ? kSignBit : 0;
    bits = std::max(bits & ~kSignBit, number & kExponentBits) | (bits & kSignBit) | sign;
  }

  /// `number` is rounded already.
  RHEA_HOST_DEVICE uint32_t encode(uint32_t number) const {
    const auto magnitude = static_cast<int>((number & ~kSignBit) >> 20);
    const int code = std::max(magnitude - below_lowest(), is_signed() ? 0 : 1);
    return magnitude == 0 || code == 0 ? 0 : code | (number >> 31 << 7);
  }

  RHEA_HOST_DEVICE float decode(uint32_t code) const {
    const auto level = static_cast<int>(code & highest_code());
    const uint32_t sign = (code << 24) & bits & kSignBit;
    return std::bit_cast<float>(level == 0 ? 0 : sign | static_cast<uint32_t>(level + below_lowest()) << 20);
  }

 private:
  RHEA_HOST_DEVICE bool is_signed() const { return (bits & kSignBit) != 0; }
  RHEA_HOST_DEVICE int highest_code() const { return is_signed() ? 127 : 255; }

  /// The exponent and three mantissa bits that the code 0 would have, were it not kept for zero.
  RHEA_HOST_DEVICE int below_lowest() const {
    return static_cast<int>((bits & kExponentBits) >> 20) + 7 - highest_code();
  }
};

/// Whether kernels can reach all of them 16 bytes at a time.
template <class... T>
bool are_aligned(const T*... addresses) {
  return ((reinterpret_cast<uintptr_t>(addresses) % 16 == 0) && ...);
}

/// A run of numbers in memory. `extra` has the rests of split numbers, or the scales of 8-bit ones.
struct Stored {
  void* data = nullptr;
  void* extra = nullptr;
  Storage storage = Storage::kFloat32;

  bool is_aligned() const { return are_aligned(data, storage == Storage::kInt8 ? nullptr : extra); }

  RHEA_HOST_DEVICE float operator[](int64_t i) const {
    if (storage == Storage::kFloat32) return static_cast<const float*>(data)[i];
    if (storage == Storage::kInt8) return scale_of(i).decode(static_cast<const uint8_t*>(data)[i]);
    const int rest = storage == Storage::kSplit32   ? static_cast<const int16_t*>(extra)[i]
                     : storage == Storage::kSplit24 ? static_cast<const int8_t*>(extra)[i] * 256
                                                    : 0;
    return join_halves(static_cast<const uint16_t*>(data)[i], static_cast<int16_t>(rest));
  }

  RHEA_HOST_DEVICE BlockScale scale_of(int64_t i) const {
    return {uint32_t{static_cast<const uint16_t*>(extra)[i / kScaleBlock]} << 16};
  }

  /// On the CPU: rounds and writes a block, or the shorter last one. `first` is a multiple of kScaleBlock.
  void write_block(int64_t first, const float* values, int count, Rounder round) const {
    if (storage == Storage::kFloat32) {
      std::copy_n(values, count, static_cast<float*>(data) + first);
      return;
    }
    uint32_t rounded[kScaleBlock];
    BlockScale scale;
    for (int i = 0; i < count; ++i) scale.include(rounded[i] = round(values[i], dropped_bits(storage)));
    if (storage == Storage::kInt8) {
      static_cast<uint16_t*>(extra)[first / kScaleBlock] = scale.bits >> 16;
      for (int i = 0; i < count; ++i) static_cast<uint8_t*>(data)[first + i] = scale.encode(rounded[i]);
      return;
    }
    for (int i = 0; i < count; ++i) {
      static_cast<uint16_t*>(data)[first + i] = high_half(rounded[i]);
      if (storage == Storage::kSplit32) static_cast<uint16_t*>(extra)[first + i] = rounded[i];
      if (storage == Storage::kSplit24) static_cast<uint8_t*>(extra)[first + i] = rounded[i] >> 8;
    }
  }
};

/// On the CPU: calls work(first, count) for each block of `size` numbers.
template <class Work>
void for_each_block(int64_t size, const Work& work) {
  for (int64_t first = 0; first < size; first += kScaleBlock)
    work(first, static_cast<int>(std::min<int64_t>(kScaleBlock, size - first)));
}

}  // namespace rhea::kernels
