#include "rhea/models/common/hugging_face.h"

#include "rhea/models/gemma3/options.h"

namespace rhea::gemma3 {
namespace {

/// Of a model with images, `gemma3`, it takes the text model.
struct Converter final : HfConverter {
  Strings model_types() const override { return {"gemma3_text", "gemma3"}; }

  Json text_config(const Json& given) const override {
    const bool has_images = given.at("model_type") == "gemma3";
    Json config = hf::with_defaults(has_images ? hf::value_or(given, "text_config", Json::object()) : given,
                                    {262'208, 2304, 9216, 26, 8},
                                    {{"num_key_value_heads", 4},
                                     {"head_dim", 256},
                                     {"hidden_activation", "gelu_pytorch_tanh"},
                                     {"max_position_embeddings", 131'072},
                                     {"tie_word_embeddings", true},
                                     {"sliding_window", 4096},
                                     {"rope_theta", 1e6},
                                     {"pad_token_id", 0},
                                     {"eos_token_id", 1},
                                     {"bos_token_id", 2}});
    for (const char* key : {"model_type", "pad_token_id", "eos_token_id", "bos_token_id"})
      config[key] = hf::value_or(given, key, config.value(key, Json()));
    return config;
  }

  Json read_config(const Json& given) const override {
    const Json config = text_config(given);
    hf::refuse_other_values(config, {{"use_bidirectional_attention", false}, {"attention_dropout", 0}});
    const int64_t pattern = std::max(hf::value_or(config, "sliding_window_pattern", 6).get<int>(), 1);
    return hf::merged({hf::read_stream(config, "hidden_activation"),
                       hf::read_heads(config),
                       hf::read_two_ropes(config, hf::value_or(config, "rope_local_base_freq", 1e4)),
                       hf::read_windows(config, [&](int64_t layer) { return (layer + 1) % pattern == 0; }),
                       {{"query_pre_attn_scalar", hf::value_or(config, "query_pre_attn_scalar", 256)},
                        {"attention_bias", hf::value_or(config, "attention_bias", false)},
                        {"logit_softcap", config.value("final_logit_softcapping", Json())}}});
  }

  Json write_config(const Value& model) const override {
    auto o = Schema::read_known<Options>(model);
    const std::optional<double> cap = std::exchange(o.logit_softcap, {});
    const int64_t scalar = std::llround(o.query_pre_attn_scalar);
    hf::require_for_export("Gemma 3", {{o.dim % o.n_heads == 0, "a model.n_heads that divides model.dim"},
                                       {static_cast<double>(scalar) == o.query_pre_attn_scalar,
                                        "a whole number as model.query_pre_attn_scalar"}});
    return hf::merged({hf::write_sizes(o, "gemma3_text", "Gemma3", "hidden_activation"),
                       hf::write_two_ropes(o.rope, o.sliding_rope),
                       hf::write_windows(o),
                       {{"rope_local_base_freq", o.sliding_rope.theta},
                        {"query_pre_attn_scalar", scalar},
                        {"attention_bias", o.attention_bias},
                        {"final_logit_softcapping", cap ? Json(*cap) : Json()}}});
  }

  std::vector<Counterpart> counterparts(const std::string& name, int64_t /*rows*/) const override {
    return {{hf::llama_name(hf::renamed(name, {{".ffn_norm.", ".pre_feedforward_layernorm."},
                                               {".post_attention_norm.", ".post_attention_layernorm."},
                                               {".post_ffn_norm.", ".post_feedforward_layernorm."}}))}};
  }

  std::optional<std::string> usual_name(const std::string& stored) const override {
    for (const char* part : {"vision_tower.", "multi_modal_projector."}) {
      if (stored.find(part) != std::string::npos) return std::nullopt;
    }
    return hf::renamed(stored, {{"language_model.", ""}});
  }
};

RHEA_REGISTER_HF_CONVERTER("gemma3", Converter);

}  // namespace
}  // namespace rhea::gemma3
