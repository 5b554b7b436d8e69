#include "rhea/models/llama/hugging_face.h"

#include "rhea/models/common/hugging_face.h"

namespace rhea::llama {
namespace {

/// Qwen's configs often switch a window on for layers that the model does not have. Qwen3-MoE has it in all or in none.
Json read_qwen_windows(Json config) {
  if (config.at("model_type") == "llama" || config.value("use_sliding_window", Json()) != true)
    config["sliding_window"] = nullptr;
  if (config.at("model_type") == "qwen3_moe" || config["sliding_window"].is_null()) config.erase("layer_types");
  return hf::read_windows(config, [&](int64_t layer) {
    return config.at("model_type") != "qwen3_moe" && layer < config.value("max_window_layers", Json(0));
  });
}

RHEA_REGISTER_HF_CONVERTER("llama3", Converter);

}  // namespace

Json Converter::value_or(const Json& map, const char* key, const Json& fallback) {
  return hf::value_or(map, key, fallback);
}

Json Converter::with_defaults(const Json& config) {
  const Json& type = config.at("model_type");
  Json qwen{{"num_key_value_heads", 32},
            {"max_position_embeddings", 32'768},
            {"max_window_layers", 28},
            {"sliding_window", 4096}};
  if (type == "qwen2" || type == "qwen3") return hf::with_defaults(config, {151'936, 4096, 22'016, 32, 32}, qwen);
  qwen.update({{"num_key_value_heads", 4}, {"num_experts_per_tok", 8}});
  if (type == "qwen3_moe") return hf::with_defaults(config, {151'936, 2048, 6144, 24, 32}, qwen);
  return hf::with_defaults(config, {32'000, 4096, 11'008, 32, 32}, Json::object());
}

Json Converter::read_config(const Json& given) const {
  const Json config = with_defaults(given);
  const std::string type = config.at("model_type");
  const bool attention_bias = type != "qwen2" && value_or(config, "attention_bias", false) == true;
  return hf::merged({hf::read_stream(config),
                     hf::read_heads(config),
                     hf::read_rope(config),
                     read_qwen_windows(config),
                     {{"head_dim", value_or(config, "head_dim", type == "qwen3" ? Json(128) : Json())},
                      {"qkv_bias", type == "qwen2" || attention_bias},
                      {"attention_output_bias", attention_bias},
                      {"mlp_bias", type == "llama" && value_or(config, "mlp_bias", false) == true},
                      {"qk_norm", type.starts_with("qwen3")}}});
}

Strings Converter::ignored_keys(const Json& config) const {
  return value_or(config, "attention_dropout", 0) == 0 ? Strings{} : Strings{"attention_dropout"};
}

Json Converter::sizes_of(const Options& o) {
  // Llama and Qwen3 have biases on all four of attention's projections or on none. Qwen2 has them on q, k and v.
  if (o.qkv_bias && o.qk_norm && !o.attention_output_bias)
    throw InputError(
        "transformers has no model with both model.qkv_bias and model.qk_norm, unless it has "
        "model.attention_output_bias too");
  if (o.attention_output_bias && !o.qkv_bias)
    throw InputError("transformers has no model with model.attention_output_bias but without model.qkv_bias");
  if (o.mlp_bias && (o.qk_norm || o.qkv_bias != o.attention_output_bias))
    throw InputError("transformers has model.mlp_bias only for Llama, and not for Qwen");
  const std::string family = o.qk_norm ? "Qwen3" : o.qkv_bias && !o.attention_output_bias ? "Qwen2" : "Llama";
  Json config = hf::merged({hf::write_sizes(o, lowercase(family), family), hf::write_rope(o.rope)});
  if (o.attention_output_bias) config["attention_bias"] = true;
  if (o.mlp_bias) config["mlp_bias"] = true;
  if (const Json windows = hf::write_windows(o); windows.contains("sliding_window"))
    config = hf::merged({config, windows, {{"use_sliding_window", true}}});
  return config;
}

Json Converter::write_config(const Value& model) const {
  const auto o = Schema::read_known<Options>(model);
  Json config = sizes_of(o);
  if (config["model_type"] != "llama") return config;
  if (o.dim % o.n_heads != 0)
    throw InputError("transformers needs a Llama whose model.n_heads ", o.n_heads, " divides model.dim ", o.dim);
  if (config.contains("sliding_window"))
    throw InputError("transformers has model.sliding_window for Qwen and Mistral, and not for Llama");
  return config;
}

std::vector<HfConverter::Counterpart> Converter::counterparts(const std::string& name, int64_t /*rows*/) const {
  return {{hf::llama_name(name)}};
}

}  // namespace rhea::llama
