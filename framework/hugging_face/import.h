#pragma once

#include "rhea/framework/base/json.h"
#include "rhea/framework/hugging_face/converter.h"
#include "rhea/framework/nn/module.h"

namespace rhea {

/// The `model` section for a Hugging Face folder's config.json. `asked` is the model.name that the user has set, if
/// any. Throws InputError if the folder holds another family.
Value hf_model_options(const fs::path& folder, const std::string& asked = "");

struct ImportNotes {
  Strings tensors;       ///< For the log: the optional ones that only the folder or only the model has.
  Strings ignored_keys;  ///< Of config.json, which would change training in transformers.
};

/// Reads this rank's parts of the weights. Throws InputError for a tensor that is missing, misshapen or left over.
/// The vocabulary may be larger than the folder's.
ImportNotes load_hf_weights(const fs::path& folder, const std::string& model_name, const Module& model);

}  // namespace rhea
