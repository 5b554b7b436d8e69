#include "rhea/framework/hugging_face/quantized.h"

#include <ATen/ATen.h>

namespace rhea {
namespace {

using Stored = HfWeights::Source;

[[noreturn]] void refuse_scales(const Stored& values, const Stored& scales) {
  throw InputError(scales.label, " is ", scales.dtype, " ", at::IntArrayRef(scales.shape), ", which does not fit the ",
                   values.dtype, " ", at::IntArrayRef(values.shape), " that it scales");
}

Stored from_float8(const Stored& values, const Stored& scales, Shape tile) {
  if (values.shape.size() < tile.size() || std::ranges::min(tile) < 1) refuse_scales(values, scales);
  tile.insert(tile.begin(), values.shape.size() - tile.size(), 1);
  Shape tiles;
  std::ranges::transform(values.shape, tile, std::back_inserter(tiles), ceil_div);
  if (scales.shape != tiles) refuse_scales(values, scales);
  const auto read = [values, scales, tile](const Box& box) {
    Tensor factors = scales.read(Box::whole(scales.shape)).to(at::kFloat);
    for (int64_t axis = 0; axis < std::ssize(tile); ++axis)
      factors = factors.index_select(axis, (box.offsets[axis] + at::arange(box.sizes[axis])).div(tile[axis], "floor"));
    return values.read(box).to(at::kFloat) * factors;
  };
  return {values.label, "F32", values.shape, read};
}

// blocks: [experts, outputs, inputs / 32, 16], the low half of a byte first. transformers widens them to
// [experts, inputs, outputs].
Stored from_mxfp4(const Stored& blocks, const Stored& scales) {
  constexpr int64_t kBytes = 16;
  constexpr int kExponentBias = 127;
  const Shape& s = blocks.shape;
  if (blocks.dtype != "U8" || scales.dtype != "U8" || s.size() != 4 || s[3] != kBytes ||
      scales.shape != Shape{s[0], s[1], s[2]})
    refuse_scales(blocks, scales);
  const auto read = [blocks, scales](const Box& box) {
    const auto experts_of = [&](const Stored& source) {
      Box part = Box::whole(source.shape);
      part.offsets[0] = box.offsets[0];
      part.sizes[0] = box.sizes[0];
      return source.read(part).to(at::kLong);
    };
    const Tensor sizes = at::tensor({0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F});
    const Tensor bytes = experts_of(blocks);
    const Tensor codes = at::stack({bytes % 16, bytes.div(16, "floor")}, 4).flatten(3);
    const Tensor factors = (experts_of(scales) - kExponentBias).to(at::kFloat).exp2().unsqueeze(3);
    Box within = box;
    within.offsets[0] = 0;
    return within.of((at::cat({sizes, -sizes}).take(codes) * factors).flatten(2).mT());
  };
  return {blocks.label, "F32", {s[0], s[2] * 2 * kBytes, s[1]}, read};
}

}  // namespace

void widen_quantized(std::map<std::string, Stored>& sources, const Json& config) {
  Json settings = config.value("quantization_config", Json());
  if (!settings.is_object()) settings = {{"quant_method", "fp8"}};
  const Json method = settings.value("quant_method", Json());
  if (method != "fp8" && method != "mxfp4") {
    throw InputError("rhea does not support quantization_config with the quant_method ", quote(method.dump()),
                     "; it widens fp8 and mxfp4");
  }
  const Json tile = settings.value("weight_block_size", Json());
  for (const auto& [name, source] : std::map(sources)) {
    if (source.dtype == "F8_E4M3") {
      const auto scales = sources.extract(name + "_scale_inv");
      if (scales.empty()) throw InputError(source.label, " is in FP8, but there is no ", name, "_scale_inv");
      sources[name] = from_float8(source, scales.mapped(),
                                  tile.is_array() && tile.size() == 2 ? tile.get<Shape>() : Shape{128, 128});
    } else if (const std::string stem = name.substr(0, name.rfind('_'));
               name == stem + "_blocks" && sources.contains(stem + "_scales")) {
      sources[stem] = from_mxfp4(source, sources.extract(stem + "_scales").mapped());
      sources.erase(name);
    }
  }
}

}  // namespace rhea
