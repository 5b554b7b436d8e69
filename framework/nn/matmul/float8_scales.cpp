#include "rhea/framework/nn/matmul/float8_scales.h"

#include <ATen/ATen.h>

#include "rhea/kernels/float8/float8.h"

namespace rhea {
namespace {

enum Column : uint8_t { kUnit, kSeen, kPeak, kIsNew, kColumns };  // Of a kernels::Float8Range.

constexpr std::array kPartNames{"float8_ranges", "float8_expert_ranges", "float8_head_ranges"};

/// The smallest power of two that keeps `peak` from saturating.
Tensor unit_for(const Tensor& peak) {
  return (peak / kernels::kLargestFloat8).clamp(0x1p-60, 0x1p60).log2_().ceil_().exp2_();
}

}  // namespace

OptionalTensor Float8Scales::Scale::range() const { return Context::is_training ? OptionalTensor(row_) : std::nullopt; }

const Quantizer& Float8Scales::Scale::for_width(int64_t width) const {
  return width % kernels::kFloat8Multiple == 0 ? *this : none();
}

void Float8Scales::Scale::adopt_measure() const {
  row_[kUnit].copy_(at::where(row_[kPeak] > 0, row_[kUnit], unit_for(row_[kSeen])));  // A resumed run keeps its own.
  is_measured_ = true;
}

const Float8Scales::Scale& Float8Scales::add(std::string name, Part part, Weight* weight) {
  const auto known = weight != nullptr ? std::ranges::find(scales_, weight, &Scale::weight_) : scales_.end();
  if (known != scales_.end()) return *known;
  const bool leaves_gpu = weight != nullptr && (weight->is_frozen() || weight->parameters()[0].is_offloaded);
  if (leaves_gpu && part != Part::kHead) weight->offload_value();  // A head may be tied.
  return scales_.emplace_back(std::move(name), part, weight);
}

void Float8Scales::allocate(at::Device device) {
  // An activation's or a gradient's peak is forgotten by half in 14 steps. A weight's never is, since a step that
  // leaves a weight alone does not see it.
  constexpr float kFading = 0.95F;
  table_ = at::zeros({std::ssize(scales_), kColumns}, at::device(device).dtype(at::kFloat));
  std::vector<float> fading;
  for (size_t part = 0; part < kPartNames.size(); ++part) {
    for (Scale& scale : scales_) {
      if (scale.part_ != static_cast<Part>(part)) continue;
      scale.row_ = table_[std::ssize(fading)];
      scale.is_measured_ = device.is_meta();
      fading.push_back(scale.weight_ != nullptr ? 1 : kFading);
    }
  }
  fading_ = at::tensor(fading).to(device);
  has_started_ = device.is_meta();
  if (has_started_) keep_quantized_weights();  // A plan counts them.
}

void Float8Scales::keep_quantized_weights() {
  for (const Scale& scale : scales_) {
    if (scale.weight_ != nullptr) scale.weight_->keep_quantized(at::kFloat8_e4m3fn, scale.row_);
  }
}

// As in a skipped step, only the rows that have no peak yet take what has been seen.
void Float8Scales::start_step(const Mesh& world) {
  if (std::exchange(has_started_, true)) return;
  keep_quantized_weights();  // No earlier, since a program may run the model before the first step.
  requantize_weights(/*only_new_units=*/false);
  end_step(world, table_.new_ones({1}));
  for (const Scale& scale : scales_) scale.is_measured_ = scale.is_measured_ || scale.weight_ != nullptr;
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
  std::vector<Operand> quantized;
  Tensors weights;
  for (const Scale& scale : scales_) {
    if (scale.weight_ == nullptr) continue;
    for (const Parameter& parameter : scale.weight_->parameters()) {
      if (!parameter.quantized) continue;
      quantized.push_back(*parameter.quantized);
      weights.push_back(parameter.compute.local());
    }
  }
  kernels::requantize(quantized, weights, only_new_units);
}

// Two norms without a gain may have one path. Their order then tells them apart.
std::map<std::string, Tensor> Float8Scales::state() const {
  std::map<std::string, Tensor> state;
  for (const Scale& scale : scales_) {
    for (std::string name = "float8/" + scale.name_; !state.emplace(name, scale.row_).second;) name += '+';
  }
  return state;
}

std::map<std::string, Tensor> Float8Scales::state_by_position() const {
  std::map<std::string, Tensor> state;
  for (int64_t part = 0, row = 0; const char* name : kPartNames) {
    const int64_t rows = std::ranges::count(scales_, static_cast<Part>(part++), &Scale::part_);
    if (rows > 0) state[name] = table_.narrow(0, std::exchange(row, row + rows), rows);
  }
  return state;
}

}  // namespace rhea
