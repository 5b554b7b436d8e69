#include "rhea/framework/hugging_face/assets.h"

#include "rhea/framework/base/json_file.h"
#include "rhea/framework/hugging_face/tokenizer.h"

namespace rhea {
namespace {

constexpr std::array kAssets{"tokenizer.json",     "tokenizer_config.json",
                             "tokenizer.model",    "vocab.json",
                             "vocab.txt",          "merges.txt",
                             "spiece.model",       "special_tokens_map.json",
                             "added_tokens.json",  "chat_template.jinja",
                             "chat_template.json", "generation_config.json"};
constexpr const char* kMoreTemplates = "additional_chat_templates";
constexpr std::array kRoles{"bos_token", "eos_token", "pad_token"};

void copy_assets(const fs::path& assets, const fs::path& folder) {
  std::vector<fs::path> names(kAssets.begin(), kAssets.end());
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(assets / kMoreTemplates, missing))
    names.push_back(kMoreTemplates / entry.path().filename());
  for (const auto& entry : fs::directory_iterator(assets, missing)) {  // What an auto_map may name.
    const fs::path name = entry.path().filename();
    if (name.string().starts_with("tokenization_") && name.extension() == ".py") names.push_back(name);
  }
  for (const fs::path& name : names) {
    if (!fs::is_regular_file(assets / name)) continue;
    fs::create_directories((folder / name).parent_path());
    write_durably(folder / name, read_text(assets / name, INT32_MAX));
  }
}

/// transformers chooses a tokenizer's class by the model's family too, and a class brings its own rules for splitting
/// text and its own special tokens. Where another family would change the class, the export says that tokenizer.json
/// alone counts.
void pin_tokenizer(const HfTokenizer& tokenizer, const fs::path& folder, const Json& config) {
  const fs::path path = folder / "tokenizer_config.json";
  Json settings = read_json_object(path);
  const Json declared = settings.value("tokenizer_class", Json());
  const bool is_overruled =
      config.value("model_type", "") == "qwen2" && declared.dump().find("Qwen2") == std::string::npos;
  if (declared.is_string() && !is_overruled) return;
  for (const char* role : kRoles) {
    const std::optional<int64_t> id = tokenizer.special_id(role);
    if (id && settings.value(role, Json()).is_null() && tokenizer.vocabulary().contains(*id))
      settings[role] = tokenizer.vocabulary().at(*id);
  }
  settings["tokenizer_class"] = "PreTrainedTokenizerFast";
  if (is_overruled) {
    // For qwen2, transformers 5 heeds tokenizer_class only beside a class that the folder defines. It runs that code
    // only under trust_remote_code, and the result is the same either way.
    settings["auto_map"] = {{"AutoTokenizer", {nullptr, "tokenization_plain.PlainTokenizer"}}};
    fs::remove(folder / "tokenization_plain.py");
    write_durably(folder / "tokenization_plain.py",
                  "from transformers import PreTrainedTokenizerFast\n\n\n"
                  "class PlainTokenizer(PreTrainedTokenizerFast):\n    pass\n");
  }
  fs::remove(path);
  write_durably(path, settings.dump(2) + '\n');
}

/// A key of the RoPE scaling of the layers without a window.
Json rope_value(const Json& config, const char* name, const Json& otherwise) {
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (config.value(key, Json()).is_object())
      return config[key].value("full_attention", config[key]).value(name, otherwise);
  }
  return otherwise;
}

}  // namespace

void adopt_tokenizer(const fs::path& assets, const Json& original, const fs::path& folder, Json& config) {
  copy_assets(assets, folder);
  const HfTokenizer tokenizer(assets);
  for (const char* role : kRoles) {
    const std::string key = str(role, "_id");
    if (!original.value(key, Json()).is_null()) {
      config[key] = original[key];
    } else if (const auto id = tokenizer.special_id(role); id && *id < config.value("vocab_size", INT64_MAX)) {
      config[key] = *id;
    }
  }
  if (original.value("model_type", Json()) == config["model_type"]) {
    if (original.contains("tokenizer_class")) config["tokenizer_class"] = original["tokenizer_class"];
  } else if (fs::exists(assets / "tokenizer.json")) {
    pin_tokenizer(tokenizer, folder, config);
  }
}

void adopt_context_length(const Json& original, int64_t trained, Json& config) {
  constexpr const char* kKey = "max_position_embeddings";
  if (rope_value(config, "rope_type", "") == "dynamic") return;  // Another length would change its frequencies.
  Json& length = config[kKey];
  if (original.value(kKey, Json()).is_number()) {
    // The converter works the length out from RoPE's scaling, which holds only if this run has changed that.
    const bool is_unchanged = rope_value(original, "factor", 1) == rope_value(config, "factor", 1);
    length = is_unchanged ? original[kKey] : std::max(original[kKey], length);
  }
  length = std::max(length, Json(trained));
}

}  // namespace rhea
