#include "rhea/models/llama/hugging_face.h"

namespace rhea::llama {
namespace {

using Renames = std::initializer_list<std::pair<std::string_view, std::string_view>>;

constexpr std::array kScalingKeys{"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"};

void refuse_if(bool present, const Json& config, const char* key) {
  if (present) throw InputError("rhea does not support ", key, ": ", quote(config.at(key).dump()));
}

RHEA_REGISTER_HF_CONVERTER("llama3", Converter);

}  // namespace

Json Converter::value_or(const Json& map, const char* key, const Json& fallback) {
  return map.contains(key) && !map[key].is_null() ? map[key] : fallback;
}

Json Converter::read_config(const Json& config) const {
  const std::string type = config.at("model_type");
  refuse_if(value_or(config, "hidden_act", "silu") != "silu", config, "hidden_act");
  for (const char* key : {"attention_bias", "mlp_bias", "use_sliding_window", "quantization_config"}) {
    const bool is_ignored = type == "qwen2" && key == std::string_view("attention_bias");
    refuse_if(!is_ignored && value_or(config, key, false) != false, config, key);
  }
  const Json rope = value_or(config, "rope_scaling", value_or(config, "rope_parameters", Json::object()));
  const Json rope_type = value_or(rope, "rope_type", value_or(rope, "type", "default"));
  if (rope_type != "default" && rope_type != "llama3")
    throw InputError("its RoPE scaling is ", rope_type.dump(), "; rhea has \"default\" and \"llama3\"");
  for (const Json& map : {config, rope})
    refuse_if(value_or(map, "partial_rotary_factor", 1) != 1, map, "partial_rotary_factor");
  Json scaling{{"factor", 1}};
  for (const char* key : kScalingKeys) {
    if (rope_type == "llama3") scaling[key] = rope.at(key);
  }

  const Json kv_heads = type == "llama" ? Json() : Json(type == "qwen3_moe" ? 4 : 32);
  return {{"dim", config.at("hidden_size")},
          {"n_layers", config.at("num_hidden_layers")},
          {"n_heads", config.at("num_attention_heads")},
          {"n_kv_heads", config.value("num_key_value_heads", kv_heads)},
          {"head_dim", value_or(config, "head_dim", type == "qwen3" ? Json(128) : Json())},
          {"vocab_size", config.at("vocab_size")},
          {"ffn_dim", config.at("intermediate_size")},
          {"norm_eps", value_or(config, "rms_norm_eps", 1e-6)},
          {"rope_theta", value_or(rope, "rope_theta", value_or(config, "rope_theta", 10'000))},
          {"rope_scaling", scaling},
          {"tie_embeddings", value_or(config, "tie_word_embeddings", false)},
          {"qkv_bias", type == "qwen2"},
          {"qk_norm", type.starts_with("qwen3")}};
}

Json Converter::sizes_of(const Options& o) {
  if (o.qkv_bias && o.qk_norm) throw InputError("transformers has no model with both model.qkv_bias and model.qk_norm");
  const RopeOptions::Scaling& scaling = o.rope.scaling;
  const bool scaled = scaling.factor != 1;
  Json rope{{"rope_type", scaled ? "llama3" : "default"}, {"rope_theta", o.rope.theta}};
  const Json values{scaling.factor, scaling.low_freq_factor, scaling.high_freq_factor,
                    scaling.original_max_position_embeddings};
  for (size_t i = 0; scaled && i < kScalingKeys.size(); ++i) rope[kScalingKeys[i]] = values[i];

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
  if (scaled) {
    config["rope_scaling"] = rope;
    config["max_position_embeddings"] =
        std::llround(scaling.factor * static_cast<double>(scaling.original_max_position_embeddings));
  }
  return config;
}

Json Converter::write_config(const Value& model) const {
  const auto o = Schema::read_known<Options>(model);
  const std::string family = o.qk_norm ? "Qwen3" : o.qkv_bias ? "Qwen2" : "Llama";
  if (family == "Llama" && o.dim % o.n_heads != 0)
    throw InputError("transformers needs a Llama whose model.n_heads ", o.n_heads, " divides model.dim ", o.dim);
  Json config = sizes_of(o);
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
