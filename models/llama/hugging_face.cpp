#include "rhea/models/llama/hugging_face.h"

namespace rhea::llama {
namespace {

using Renames = std::initializer_list<std::pair<std::string_view, std::string_view>>;

using ScalingType = RopeOptions::ScalingType;

constexpr const char* kOriginalLength = "original_max_position_embeddings";

void refuse_if(bool present, const Json& config, const char* key) {
  if (present) throw InputError("rhea does not support ", key, ": ", quote(config.at(key).dump()));
}

/// What transformers takes for a key that config.json leaves out.
Json defaults_of(const std::string& type) {
  Json defaults{{"vocab_size", 32'000},
                {"hidden_size", 4096},
                {"intermediate_size", 11'008},
                {"num_hidden_layers", 32},
                {"num_attention_heads", 32},
                {"num_key_value_heads", nullptr},
                {"max_position_embeddings", 2048},
                {"max_window_layers", 28},
                {"sliding_window", 4096}};
  if (type.starts_with("qwen")) {
    defaults.update({{"vocab_size", 151'936},
                     {"intermediate_size", 22'016},
                     {"num_key_value_heads", 32},
                     {"max_position_embeddings", 32'768}});
  }
  if (type == "qwen3_moe") {
    defaults.update({{"hidden_size", 2048},
                     {"intermediate_size", 6144},
                     {"num_hidden_layers", 24},
                     {"num_key_value_heads", 4},
                     {"max_window_layers", 0}});
  }
  return defaults;
}

/// Qwen's configs often switch a window on for layers that the model does not have. Qwen3-MoE has it in all or in none.
Json read_window(const Json& config) {
  constexpr int64_t kMostLayers = 4096;
  const int64_t layers = std::min(config.at("num_hidden_layers").get<int64_t>(), kMostLayers);
  const Json types = config.value("layer_types", Json());
  Shape full;
  for (int64_t layer = 0; layer < layers && config.at("model_type") != "qwen3_moe"; ++layer) {
    if (types.is_array() ? types.at(layer) != "sliding_attention" : layer < config.at("max_window_layers"))
      full.push_back(layer);
  }
  if (config.at("model_type") == "llama" || config.value("use_sliding_window", Json()) != true ||
      config.at("sliding_window").is_null() || std::ssize(full) == layers)
    return Json::object();
  return {{"sliding_window", config.at("sliding_window")}, {"full_attention_layers", full}};
}

Json write_window(const Options& o) {
  Strings types;
  for (int64_t layer = 0; layer < o.n_layers; ++layer)
    types.emplace_back(o.attention(layer).window ? "sliding_attention" : "full_attention");
  if (!o.sliding_window || std::ranges::count(types, "sliding_attention") == 0) return Json::object();
  return {{"use_sliding_window", true}, {"sliding_window", *o.sliding_window}, {"layer_types", types}};
}

Json read_rope_scaling(const Json& config, Json rope) {
  for (const Json given = rope; const auto& [key, value] : given.items()) {
    if (value.is_null() && key != "truncate") rope.erase(key);
  }
  const std::string type = rope.value("rope_type", rope.value("type", "default"));
  if (type == "default") return {{"factor", 1}};
  if (type == "linear") return {{"rope_type", type}, {"factor", rope.at("factor")}};
  const Json& length = config.at("max_position_embeddings");
  Json scaling{{"rope_type", type},
               {kOriginalLength, config.value(kOriginalLength, rope.value(kOriginalLength, length))}};
  if (type == "llama3") {
    for (const char* key : {"factor", "low_freq_factor", "high_freq_factor"}) scaling[key] = rope.at(key);
    return scaling;
  }
  if (type != "yarn")
    throw InputError("its RoPE scaling is ", quote(type), "; rhea has default, linear, llama3 and yarn");
  const double factor = rope.value("factor", length.get<double>() / scaling[kOriginalLength].get<double>());
  const auto gain = [&](const char* key) { return 1 + 0.1 * rope.at(key).get<double>() * std::log(factor); };
  scaling.update({{"factor", factor}, {"truncate", rope.value("truncate", Json(true)) == true}});
  if (rope.value("mscale", 0.0) != 0 && rope.value("mscale_all_dim", 0.0) != 0)
    scaling["attention_factor"] = gain("mscale") / gain("mscale_all_dim");
  for (const char* key : {"beta_fast", "beta_slow", "attention_factor"}) {
    if (rope.contains(key)) scaling[key] = rope[key];
  }
  return scaling;
}

Json write_rope_scaling(const RopeOptions& o) {
  const RopeOptions::Scaling& s = o.scaling;
  if (o.scaling_type == ScalingType::kYarn) {
    Json rope{{"rope_type", "yarn"},
              {"factor", s.factor},
              {kOriginalLength, s.original_max_position_embeddings},
              {"beta_fast", o.yarn.beta_fast},
              {"beta_slow", o.yarn.beta_slow},
              {"truncate", o.yarn.truncate}};
    if (o.yarn.attention_factor) rope["attention_factor"] = *o.yarn.attention_factor;
    return rope;
  }
  if (s.factor == 1) return {{"rope_type", "default"}};
  if (o.scaling_type == ScalingType::kLinear) return {{"rope_type", "linear"}, {"factor", s.factor}};
  return {{"rope_type", "llama3"},
          {"factor", s.factor},
          {kOriginalLength, s.original_max_position_embeddings},
          {"low_freq_factor", s.low_freq_factor},
          {"high_freq_factor", s.high_freq_factor}};
}

RHEA_REGISTER_HF_CONVERTER("llama3", Converter);

}  // namespace

Json Converter::value_or(const Json& map, const char* key, const Json& fallback) {
  return map.contains(key) && !map[key].is_null() ? map[key] : fallback;
}

Json Converter::with_defaults(const Json& config) {
  Json whole = defaults_of(config.at("model_type"));
  whole.update(config);
  return whole;
}

Json Converter::read_config(const Json& given) const {
  const Json config = with_defaults(given);
  const std::string type = config.at("model_type");
  const Json activation = value_or(config, "hidden_act", "silu");
  refuse_if(activation != "silu" && activation != "swish", config, "hidden_act");
  refuse_if(value_or(config, "quantization_config", false) != false, config, "quantization_config");
  Json rope = value_or(config, "rope_scaling", Json::object());
  if (rope.empty()) rope = value_or(config, "rope_parameters", Json::object());
  for (const Json& map : {config, rope})
    refuse_if(value_or(map, "partial_rotary_factor", 1) != 1, map, "partial_rotary_factor");

  const bool attention_bias = type != "qwen2" && value_or(config, "attention_bias", false) == true;
  Json options{{"dim", config.at("hidden_size")},
               {"n_layers", config.at("num_hidden_layers")},
               {"n_heads", config.at("num_attention_heads")},
               {"n_kv_heads", config.at("num_key_value_heads")},
               {"head_dim", value_or(config, "head_dim", type == "qwen3" ? Json(128) : Json())},
               {"vocab_size", config.at("vocab_size")},
               {"ffn_dim", config.at("intermediate_size")},
               {"norm_eps", value_or(config, "rms_norm_eps", 1e-6)},
               {"rope_theta", value_or(rope, "rope_theta", value_or(config, "rope_theta", 10'000))},
               {"rope_scaling", read_rope_scaling(config, rope)},
               {"tie_embeddings", value_or(config, "tie_word_embeddings", false)},
               {"qkv_bias", type == "qwen2" || attention_bias},
               {"attention_output_bias", attention_bias},
               {"mlp_bias", type == "llama" && value_or(config, "mlp_bias", false) == true},
               {"qk_norm", type.starts_with("qwen3")}};
  options.update(read_window(config));
  return options;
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
  const RopeOptions::Scaling& scaling = o.rope.scaling;
  Json rope = write_rope_scaling(o.rope);
  const bool scaled = rope["rope_type"] != "default";
  rope["rope_theta"] = o.rope.theta;

  // Old readers know only rope_theta and rope_scaling; new ones let rope_scaling replace rope_parameters.
  Json config{{"hidden_size", o.dim},
              {"num_hidden_layers", o.n_layers},
              {"num_attention_heads", o.n_heads},
              {"num_key_value_heads", o.attention().kv_heads},
              {"head_dim", o.attention().head_size},
              {"vocab_size", o.vocab_size},
              {"intermediate_size", o.hidden_dim()},
              {"hidden_act", "silu"},
              {"rms_norm_eps", o.norm_eps},
              {"tie_word_embeddings", o.tie_embeddings},
              {"rope_theta", o.rope.theta},
              {"rope_parameters", rope}};
  if (o.attention_output_bias) config["attention_bias"] = true;
  if (o.mlp_bias) config["mlp_bias"] = true;
  config.update(write_window(o));
  if (scaled) {
    config["rope_scaling"] = rope;
    config["max_position_embeddings"] =
        std::llround(scaling.factor * static_cast<double>(scaling.original_max_position_embeddings));
  }
  return config;
}

Json Converter::write_config(const Value& model) const {
  const auto o = Schema::read_known<Options>(model);
  const std::string family = o.qk_norm ? "Qwen3" : o.qkv_bias && !o.attention_output_bias ? "Qwen2" : "Llama";
  if (family == "Llama" && o.dim % o.n_heads != 0)
    throw InputError("transformers needs a Llama whose model.n_heads ", o.n_heads, " divides model.dim ", o.dim);
  Json config = sizes_of(o);
  if (family == "Llama" && config.contains("sliding_window"))
    throw InputError("transformers has model.sliding_window for Qwen, and not for Llama");
  config.update({{"model_type", lowercase(family)}, {"architectures", Json::array({family + "ForCausalLM"})}});
  return config;
}

std::vector<HfConverter::Counterpart> Converter::counterparts(const std::string& name, int64_t /*rows*/) const {
  if (name == "output.weight") return {{"lm_head.weight"}};
  std::string theirs = name;
  for (const auto& [from, to] : Renames{{"tok_embeddings.", "embed_tokens."},
                                        {".attention_norm.", ".input_layernorm."},
                                        {".ffn_norm.", ".post_attention_layernorm."},
                                        {".attention.", ".self_attn."},
                                        {".feed_forward.", ".mlp."},
                                        {".wq.", ".q_proj."},
                                        {".wk.", ".k_proj."},
                                        {".wv.", ".v_proj."},
                                        {".wo.", ".o_proj."},
                                        {".w1.", ".gate_proj."},
                                        {".w3.", ".up_proj."},
                                        {".w2.", ".down_proj."}}) {
    if (const size_t place = theirs.find(from); place != std::string::npos) theirs.replace(place, from.size(), to);
  }
  return {{"model." + theirs}};
}

}  // namespace rhea::llama
