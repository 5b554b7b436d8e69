#include "rhea/framework/hugging_face/assets.h"

#include "rhea/framework/base/json.h"
#include "rhea/framework/hugging_face/tokenizer.h"

namespace rhea {
namespace {

constexpr const char* kMoreTemplates = "additional_chat_templates";
constexpr std::array kRoles{"bos_token", "eos_token", "pad_token"};

/// Tokenizers name their files in many ways, so this goes by the start or the end of a name.
bool is_asset(const std::string& name) {
  const auto starts = [&](const char* word) { return name.starts_with(word); };
  const auto ends = [&](const char* word) { return name.ends_with(word); };
  return std::ranges::any_of(std::array{"tokenizer", "tokenization_", "vocab.", "merges.", "special_tokens_map.",
                                        "added_tokens.", "chat_template.", "generation_config.", "tekken."},
                             starts) ||
         std::ranges::any_of(std::array{".model", ".tiktoken", ".spm"}, ends);
}

void rewrite(const fs::path& path, std::string_view text) {
  fs::remove(path);
  write_durably(path, text);
}

void copy_assets(const fs::path& assets, const fs::path& folder, bool with_code) {
  std::vector<fs::path> names;
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(assets / kMoreTemplates, missing))
    names.push_back(kMoreTemplates / entry.path().filename());
  for (const auto& entry : fs::directory_iterator(assets, missing)) {
    if (is_asset(entry.path().filename()) || (with_code && entry.path().extension() == ".py"))
      names.push_back(entry.path().filename());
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
    rewrite(folder / "tokenization_plain.py",
            "from transformers import PreTrainedTokenizerFast\n\n\n"
            "class PlainTokenizer(PreTrainedTokenizerFast):\n    pass\n");
  }
  rewrite(path, settings.dump(2) + '\n');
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
  copy_assets(assets, folder, /*with_code=*/config.contains("auto_map"));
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

void follow_training_data(const DataTokenizer& data, bool is_datas_tokenizer, const fs::path& folder, Json& config) {
  if (!data.chat_template.empty()) rewrite(folder / "chat_template.jinja", data.chat_template);

  const auto add_end_ids = [&](Json& settings) {
    Json ids = settings.value("eos_token_id", config.value("eos_token_id", Json()));
    if (!ids.is_array()) ids = ids.is_null() ? Json::array() : Json::array({ids});
    const size_t before = ids.size();
    for (const int64_t id : data.end_ids) {
      if (std::count(ids.begin(), ids.end(), id) == 0) ids.push_back(id);
    }
    if (ids.size() > before) settings["eos_token_id"] = ids.size() == 1 ? ids[0] : ids;
    return ids.size() > before;
  };
  // Where this file exists, transformers takes the end ids from it alone.
  if (const fs::path path = folder / "generation_config.json"; fs::exists(path)) {
    if (Json generation = read_json_object(path); add_end_ids(generation)) rewrite(path, generation.dump(2) + '\n');
  }
  add_end_ids(config);

  // A batch of prompts needs a token to pad with, on the left, so that each answer follows its prompt. A published
  // tokenizer stays as its users know it.
  const fs::path path = folder / "tokenizer_config.json";
  Json settings = read_json_object(path);
  if (!is_datas_tokenizer || !settings.contains("eos_token")) return;
  if (settings.value("pad_token", Json()).is_null()) settings["pad_token"] = settings["eos_token"];
  settings["padding_side"] = "left";
  rewrite(path, settings.dump(2) + '\n');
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
