#pragma once

#include <span>

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

constexpr int64_t kChunkSize = 4096;  ///< Elements per block.

/// A factor that is read from device memory when `address` is set.
struct Factor {
  const float* address;
  float value;

  RHEA_HOST_DEVICE float get() const { return address != nullptr ? *address : value; }
};

struct ScaleSlot {
  const void* in;
  void* out;
  int64_t size;
};

struct SquaresSlot {
  const void* in;
  int64_t size;
};

void launch_scale(std::span<const ScaleSlot> slots, Dtype in, Dtype out, Factor scale, int32_t* flag, Stream stream);

/// Writes one sum of squares for each chunk.
void launch_squares(std::span<const SquaresSlot> slots, Dtype dtype, Factor scale, float* partials, Stream stream);

}  // namespace rhea::kernels
