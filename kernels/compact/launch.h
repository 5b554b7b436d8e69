#pragma once

#include "rhea/kernels/compact/formats.h"
#include "rhea/kernels/multi_tensor/launch.h"

namespace rhea::kernels {

struct ConvertSlot {
  Stored to, from;
  int64_t size;

  bool is_aligned() const { return to.is_aligned() && from.is_aligned(); }
};

/// to = from, or with `adds` to + from. `step` seeds the rounding.
void launch_convert(std::span<const ConvertSlot> slots, bool adds, Factor step, Stream stream);

}  // namespace rhea::kernels
