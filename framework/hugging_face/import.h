#pragma once

#include "rhea/framework/base/json_file.h"
#include "rhea/framework/hugging_face/converter.h"
#include "rhea/framework/nn/module.h"

namespace rhea {

/// The `model` section for a Hugging Face folder's config.json.
Value hf_model_options(const fs::path& folder);

/// Reads this rank's parts of the weights. Throws InputError for a tensor that is missing, misshapen or left over.
/// The vocabulary may be larger than the folder's. Returns warnings for the log.
Strings load_hf_weights(const fs::path& folder, const std::string& model_name, const Module& model);

}  // namespace rhea
