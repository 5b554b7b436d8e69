#pragma once

#include "rhea/framework/base/json.h"
#include "rhea/framework/hugging_face/weights.h"
#include "rhea/framework/nn/module.h"

namespace rhea {

/// The `model` section for a Hugging Face folder's config.json. `asked` is the model.name that the user has set, if
/// any. Throws InputError if the folder holds another family.
Value hf_model_options(const fs::path& folder, const std::string& asked = "");

struct ImportNotes {
  Strings tensors;       ///< For the log: the optional ones that only the folder or only the model has.
  Strings ignored_keys;  ///< Of config.json, which would change training in transformers.
};

/// Reads a folder's weights one parameter at a time. Throws InputError for a tensor that is missing, misshapen or left
/// over. The vocabulary may be larger than the folder's.
class HfImport {
 public:
  HfImport(const fs::path& folder, const std::string& model_name, const Module& model);

  /// This rank's part of one of the model's parameters, or of a copy of it.
  void load(const Parameter& parameter);

  /// After all of them. It loads the buffers.
  ImportNotes finish();

 private:
  const Module& model_;
  std::unique_ptr<HfConverter> converter_;
  ImportNotes notes_;
  std::function<Tensor(const std::string&)> values_of_;  // The converter's own way, or else `weights_`.
  std::unique_ptr<HfWeights> weights_;
  bool has_own_head_;
  Strings missing_;
};

/// All of that, for the parameters that are not LoRA's.
ImportNotes load_hf_weights(const fs::path& folder, const std::string& model_name, const Module& model);

}  // namespace rhea
