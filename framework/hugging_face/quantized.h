#pragma once

#include "rhea/framework/hugging_face/weights.h"

namespace rhea {

/// Replaces each quantized tensor and its scales with one that reads as fp32. It knows two formats:
///   FP8     X in E4M3, and X_scale_inv with a factor for each tile of quantization_config.weight_block_size
///   MXFP4   X_blocks with two 4-bit numbers in a byte, and X_scales with an exponent for each 32 of them
/// Throws InputError for any other quant_method in config.json.
void widen_quantized(std::map<std::string, HfWeights::Source>& sources, const Json& config);

}  // namespace rhea
