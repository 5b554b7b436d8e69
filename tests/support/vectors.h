// The reference vectors, from RHEA_OPTIMIZER_VECTORS or else from tests/data.
#pragma once

#include <nlohmann/json.hpp>

#include "support/training.h"

namespace rhea::test {

const nlohmann::json& vector_index();

/// The tensors of one of the set's safetensors files.
Named load_vectors(const std::string& file);

}  // namespace rhea::test
