#include "rhea/framework/nn/float8_scales.h"

#include <ATen/ATen.h>

#include "rhea/framework/nn/weight.h"

namespace rhea {
namespace {

enum Column : uint8_t { kUnit, kSeen, kPeak, kIsNew, kColumns };  // Of a kernels::Float8Range.

constexpr std::array kPartNames{"float8_ranges", "float8_expert_ranges", "float8_head_ranges"};

/// The smallest power of two that keeps `peak` from saturating.
Tensor unit_for(const Tensor& peak) {
  return (peak / kernels::kLargestFloat8).clamp(0x1p-60, 0x1p60).log2_().ceil_().exp2_();
}

}  // namespace

Float8Scales::Slot Float8Scales::add(Part part, Weight* weight) {
  const auto known = weight != nullptr ? std::ranges::find(entries_, weight, &Entry::weight) : entries_.end();
  const Slot slot = known - entries_.begin();
  if (known == entries_.end()) entries_.push_back({part, weight});
  return slot;
}

void Float8Scales::allocate(at::Device device) {
  // An activation's or a gradient's peak is forgotten by half in 14 steps. A weight's never is, since a step that
  // leaves a weight alone does not see it.
  constexpr float kFading = 0.95F;
  std::vector<float> fading;
  for (size_t part = 0; part < kPartNames.size(); ++part) {
    for (Entry& entry : entries_) {
      if (entry.part != static_cast<Part>(part)) continue;
      entry.row = std::ssize(fading);
      entry.is_measured = device.is_meta();
      fading.push_back(entry.weight != nullptr ? 1 : kFading);
    }
  }
  fading_ = at::tensor(fading).to(device);
  table_ = fading_.new_zeros({std::ssize(entries_), kColumns});
}

void Float8Scales::keep_codes() {
  for (const Entry& entry : entries_) {
    if (entry.weight != nullptr) entry.weight->keep_codes(table_[entry.row]);
  }
}

// As in a skipped step, only the ranges that have no peak yet take what has been seen.
void Float8Scales::start(const Mesh& world) {
  if (std::exchange(has_started_, true)) return;
  keep_codes();  // No earlier, since a program may run the model before the first step.
  requantize_weights(/*only_new_units=*/false);
  end_step(world, table_.new_ones({1}));
  for (Entry& entry : entries_) entry.is_measured = entry.is_measured || entry.weight != nullptr;
}

void Float8Scales::adopt_first_measure(Slot slot) {
  const Tensor row = range(slot);
  row[kUnit].copy_(at::where(row[kPeak] > 0, row[kUnit], unit_for(row[kSeen])));  // A resumed run keeps its own.
  entries_[slot].is_measured = true;
}

Tensor Float8Scales::overflowed() const { return table_.select(1, kSeen).isinf().any(); }

void Float8Scales::end_step(const Mesh& world, const Tensor& skip) const {
  const Tensors columns = table_.unbind(1);
  const Tensor seen = world.all_gather(columns[kSeen].unsqueeze(0)).amax(0);
  const Tensor peak = at::maximum(seen.nan_to_num(0, 0), fading_ * columns[kPeak]);
  columns[kPeak].copy_(at::where((skip != 0) & (columns[kPeak] > 0), columns[kPeak], peak));
  const Tensor unit = unit_for(columns[kPeak]);
  columns[kIsNew].copy_(unit != columns[kUnit]);
  columns[kUnit].copy_(unit);
  requantize_weights(/*only_new_units=*/true);
  columns[kSeen].zero_();
  columns[kIsNew].zero_();
}

void Float8Scales::requantize_weights(bool only_new_units) const {
  std::vector<kernels::Float8> codes;
  Tensors weights;
  for (const Entry& entry : entries_) {
    if (entry.weight == nullptr) continue;
    for (const Parameter& parameter : entry.weight->parameters()) {
      if (!parameter.codes) continue;
      codes.push_back(*parameter.codes);
      weights.push_back(parameter.compute.local());
    }
  }
  kernels::requantize(codes, weights, only_new_units);
}

std::map<std::string, Tensor> Float8Scales::state() const {
  std::map<std::string, Tensor> state;
  for (int64_t part = 0, row = 0; const char* name : kPartNames) {
    const int64_t rows = std::ranges::count(entries_, static_cast<Part>(part++), &Entry::part);
    if (rows > 0) state[name] = table_.narrow(0, std::exchange(row, row + rows), rows);
  }
  return state;
}

}  // namespace rhea
