#pragma once

#include "rhea/framework/hugging_face/weights.h"

namespace rhea {

/// The tensors of a pytorch_model.bin, by name. Their values are read only when they are asked for. Throws InputError.
std::map<std::string, HfWeights::Source> read_pickled(const fs::path& path);

}  // namespace rhea
