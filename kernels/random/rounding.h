#pragma once

#include <bit>

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

/// One of the two nearest bf16 numbers, chosen so that the mean is `value`. The choice depends on the value and the
/// step, and not on the value's place, so it needs no state and no knowledge of the mesh.
RHEA_HOST_DEVICE inline float round_stochastically(float value, float step) {
  constexpr uint32_t kExponent = 0x7f800000;
  const auto bits = std::bit_cast<uint32_t>(value);
  uint32_t noise = bits + static_cast<uint32_t>(step) * 0x9e3779b9U;
  noise = (noise ^ (noise >> 16)) * 0x85ebca6bU;  // The multipliers of MurmurHash3's finaliser.
  noise = (noise ^ (noise >> 13)) * 0xc2b2ae35U;
  return (bits & kExponent) == kExponent ? value : std::bit_cast<float>((bits + (noise >> 16)) & 0xffff0000U);
}

}  // namespace rhea::kernels
