#pragma once

#include "rhea/framework/base/file.h"
#include "rhea/framework/hugging_face/converter.h"
#include "rhea/framework/nn/module.h"

namespace rhea {

/// Throws InputError, naming the file.
Json read_json_file(const fs::path& path);

/// The same for an object in a file that may be missing, and is then empty.
Json read_json_object(const fs::path& path);

/// The `model` section for a Hugging Face folder's config.json.
Value hf_model_options(const fs::path& folder);

/// Reads this rank's parts of the weights. Throws InputError for a tensor that is missing, misshapen or left over.
/// The vocabulary may be larger than the folder's. Returns warnings for the log.
Strings load_hf_weights(const fs::path& folder, const std::string& model_name, const Module& model);

}  // namespace rhea
