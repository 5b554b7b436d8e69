#include "rhea/kernels/compact/compact.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/compact/launch.h"

namespace rhea::kernels {
namespace {

Storage storage_of(const CompactTensor& tensor) {
  if (!tensor.extra) return tensor.data.scalar_type() == at::kFloat ? Storage::kFloat32 : Storage::kBFloat16;
  if (tensor.data.scalar_type() == at::kChar) return Storage::kInt8;
  return tensor.extra->scalar_type() == at::kShort ? Storage::kSplit32 : Storage::kSplit24;
}

int64_t runs_of(const CompactTensor& tensor) {
  return tensor.extra && storage_of(tensor) == Storage::kInt8 ? tensor.extra->size(0) : 1;
}

void convert_on_cpu(const ConvertSlot& slot, bool adds, float step) {
  for_each_block(slot.size, [&](int64_t first, int count) {
    std::array<float, kScaleBlock> values{};
    for (int i = 0; i < count; ++i) values[i] = adds ? slot.to[first + i] + slot.from[first + i] : slot.from[first + i];
    slot.to.write_block(first, values.data(), count, Rounder(step));
  });
}

void convert(const CompactTensor& to, const CompactTensor& from, bool adds, Factor step) {
  const ArgCheck check("convert_compact");
  check("values", from.data).beside(to.data).shape(to.data.sizes());
  if (to.data.numel() == 0) return;
  to.check(check);
  from.check(check);
  if (to.data.is_meta()) return;
  std::vector<ConvertSlot> slots;
  const int64_t length = to.data.numel() / std::max(runs_of(to), runs_of(from));
  for (int64_t first = 0; first < to.data.numel(); first += length)
    slots.push_back({to.stored(first), from.stored(first), length});
  if (to.data.is_cuda()) {
    RHEA_LAUNCH(to.data, launch_convert, slots, adds, step);
  } else {
    for (const ConvertSlot& slot : slots) convert_on_cpu(slot, adds, step.get());
  }
}

Tensor decoded_as(const CompactTensor& tensor, at::ScalarType dtype) {
  if (!tensor.extra) return tensor.data.to(dtype);
  Tensor values = at::empty_like(tensor.data, dtype);
  convert({values}, tensor, /*adds=*/false, {.value = kToNearest});
  return values;
}

}  // namespace

Tensor CompactTensor::float32() const { return decoded_as(*this, at::kFloat); }
Tensor CompactTensor::decoded() const { return decoded_as(*this, decoded_dtype()); }

at::ScalarType CompactTensor::decoded_dtype() const {
  if (!extra) return data.scalar_type();
  return storage_of(*this) == Storage::kInt8 ? at::kBFloat16 : at::kFloat;
}

void CompactTensor::store(const Tensor& values, const OptionalTensor& step) const {
  if (step) ArgCheck("store_compact")("step", *step).scalar(at::kFloat).beside(data);
  if (extra || (step && data.scalar_type() == at::kBFloat16)) {
    convert(*this, {values.contiguous()}, /*adds=*/false, {address<float>(step), kToNearest});
  } else if (!values.is_same(data)) {
    data.copy_(values);
  }
}

CompactTensor CompactTensor::narrow(int64_t first, int64_t count) const {
  return {data.narrow(0, first, count), extra ? OptionalTensor(extra->narrow(0, first, count)) : std::nullopt};
}

Stored CompactTensor::stored(int64_t first) const {
  const Storage storage = storage_of(*this);
  char* start = address<char>(data) + first * data.element_size();
  if (!extra) return {start, nullptr, storage};
  const int64_t first_extra =
      storage == Storage::kInt8 && first > 0 ? first / (data.numel() / runs_of(*this)) * extra->size(1) : first;
  return {start, address<char>(extra) + first_extra * extra->element_size(), storage};
}

void CompactTensor::check(const ArgCheck& check) const {
  if (data.numel() == 0) return;
  const Storage storage = storage_of(*this);
  check("data", data)
      .contiguous()
      .dtype(storage == Storage::kFloat32 ? at::kFloat
             : storage == Storage::kInt8  ? at::kChar
                                          : at::kBFloat16);
  if (!extra) return;
  check("extra", *extra).beside(data).contiguous();
  if (storage != Storage::kInt8) {
    check("extra", *extra).dtype(storage == Storage::kSplit32 ? at::kShort : at::kChar).shape(data.sizes());
    return;
  }
  const int64_t runs = runs_of(*this);
  check.that(runs > 0 && data.numel() % runs == 0, data.numel(), " numbers are not ", runs, " equal runs");
  check("extra", *extra).dtype(at::kBFloat16).shape({runs, ceil_div(data.numel() / runs, kScaleBlock)});
}

void add_stochastically(const Tensor& sum, const Tensor& term, int64_t seed) {
  convert({sum}, {term.contiguous()}, /*adds=*/true, {.value = static_cast<float>(seed)});
}

}  // namespace rhea::kernels
