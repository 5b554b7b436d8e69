#include "rhea/framework/nn/float8_scales.h"

#include <ATen/ATen.h>

#include "rhea/kernels/float8/float8.h"

namespace rhea {
namespace {

enum Column : uint8_t { kUnit, kSeen, kPeak, kColumns = 4 };

/// The smallest power of two that keeps `peak` from saturating.
Tensor unit_for(const Tensor& peak) {
  return (peak / kernels::kLargestFloat8).clamp(0x1p-60, 0x1p60).log2_().ceil_().exp2_();
}

}  // namespace

void Float8Scales::allocate(at::Device device) {
  table_ = at::zeros({slots_, kColumns}, at::TensorOptions(device).dtype(at::kFloat));
  measured_.assign(slots_, device.is_meta());
}

void Float8Scales::adopt_first_measure(Slot slot) {
  const Tensor row = table_[slot];
  row[kUnit].copy_(at::where(row[kPeak] > 0, row[kUnit], unit_for(row[kSeen])));  // A resumed run keeps its own.
  measured_[slot] = true;
}

Tensor Float8Scales::overflowed() const { return table_.select(1, kSeen).isinf().any(); }

void Float8Scales::end_step(const Mesh& world, const Tensor& skip) const {
  constexpr double kFading = 0.95;  // A peak is forgotten by half in 14 steps.
  const Tensors columns = table_.unbind(1);
  const Tensor seen = world.all_gather(columns[kSeen].unsqueeze(0)).amax(0);
  const Tensor peak = at::maximum(seen.nan_to_num(0, 0), kFading * columns[kPeak]);
  columns[kPeak].copy_(at::where((skip != 0) & (columns[kPeak] > 0), columns[kPeak], peak));
  columns[kUnit].copy_(unit_for(columns[kPeak]));
  columns[kSeen].zero_();
}

}  // namespace rhea
