// LoRA's adapters as the peft library keeps them: adapter_config.json and adapter_model.safetensors.
#pragma once

#include "rhea/framework/checkpoint/format/manifest.h"
#include "rhea/framework/hugging_face/import.h"
#include "rhea/framework/nn/model.h"

namespace rhea {

bool is_peft_folder(const fs::path& folder);

/// The folder, or the name on the Hub, of the model that its adapters belong to.
std::string peft_base(const fs::path& folder);

/// The `lora` section for it, with `base` as base_path. Throws InputError for a variant of LoRA that rhea lacks.
Value peft_options(const fs::path& folder, const std::string& base, const ModelOptions& model, int64_t max_length);

/// The base that an import of it loads. If rhea has written the folder, the record has the fingerprint to expect.
Manifest::Base peft_base_record(const fs::path& folder, const std::string& model_name, const std::string& base);

/// Loads a Hugging Face folder. If that is peft's, it loads lora.base_path and then the adapters.
ImportNotes load_hf_or_peft(const fs::path& folder, const std::string& model_name, const Module& model);

/// `read` gives an adapter's whole values. Throws InputError if peft has no place for one, or if the resolved section
/// `options` describes another model than the base does by itself.
void write_peft(const fs::path& folder, const Module& model, const Value& options, const Manifest::Base& base,
                at::ScalarType dtype, const std::function<Tensor(const Parameter&)>& read);

}  // namespace rhea
