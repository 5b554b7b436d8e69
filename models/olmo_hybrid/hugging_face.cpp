#include "rhea/models/common/hugging_face.h"

#include "rhea/models/common/hybrid.h"

namespace rhea::olmo_hybrid {
namespace {

struct Converter final : HfConverter {
  Strings model_types() const override { return {"olmo_hybrid"}; }

  Json text_config(const Json& given) const override {
    Json config =
        hf::with_defaults(given, {100'352, 3840, 11'008, 32, 30},
                          {{"max_position_embeddings", 65'536}, {"pad_token_id", 100'277}, {"eos_token_id", 100'257}});
    const auto fill = [&](const char* key, const Json& value) {
      return (config[key] = hf::value_or(config, key, value)).get<int>();
    };
    const int heads = std::max(fill("linear_num_key_heads", config["num_attention_heads"]), 1);
    fill("linear_num_value_heads", config["num_attention_heads"]);
    const int key_size = fill("linear_key_head_dim", int64_t{3} * config["hidden_size"].get<int>() / 4 / heads);
    fill("linear_value_head_dim", int64_t{2} * key_size);
    config.update(
        {{"full_attention_interval", std::min<int64_t>(hf::layers_of(config), 4)}, {"partial_rotary_factor", 1}});
    return config;
  }

  // It turns all of a head's channels, or with a rope_theta of null none.
  Json read_config(const Json& given) const override {
    const Json config = text_config(given);
    const bool has_rope = !hf::rope_map_of(config).value("rope_theta", config.value("rope_theta", Json(1))).is_null();
    return hf::merged({hybrid::read_config(config),
                       {{"partial_rotary_factor", has_rope ? 1 : 0},
                        {"max_beta", hf::value_or(config, "linear_allow_neg_eigval", true) == true ? 2 : 1}}});
  }

  Json write_config(const Value& model) const override {
    const auto o = Schema::read_known<hybrid::Options>(model);
    Json config = hybrid::write_config(o, "olmo_hybrid", "OlmoHybrid");
    const auto has = [&](const char* type) {
      return std::ranges::count(config["layer_types"].get<Strings>(), type) > 0;
    };
    const double beta = o.delta_net.max_beta, share = o.partial_rotary_factor;
    hf::require_for_export("OLMo Hybrid", {{beta == 1 || beta == 2, "a model.max_beta of 1 or 2"},
                                           {share == 0 || share == 1, "a model.partial_rotary_factor of 0 or 1"},
                                           {has("full_attention") && has("linear_attention"), "both kinds of layers"}});
    config["linear_allow_neg_eigval"] = beta == 2;
    if (share == 0)
      config.update(
          {{"rope_theta", nullptr}, {"rope_scaling", nullptr}, {"rope_parameters", {{"rope_theta", nullptr}}}});
    return config;
  }

  std::vector<Counterpart> counterparts(const std::string& name, int64_t /*rows*/) const override {
    return {
        {hf::llama_name(hybrid::their_name(hf::renamed(name, {{".post_attention_norm.", ".post_attention_layernorm."},
                                                              {".post_ffn_norm.", ".post_feedforward_layernorm."},
                                                              {"delta_net.norm.", "delta_net.o_norm."},
                                                              {".wz.", ".g_proj."},
                                                              {".wa.", ".a_proj."},
                                                              {".wb.", ".b_proj."}})))}};
  }

  Storage storage(const std::string& name, const Json& config) const override {
    return {.part_rows = name.ends_with(".conv1d.weight") ? hybrid::qkv_rows(text_config(config)) : Shape()};
  }

  std::optional<std::string> usual_name(const std::string& stored) const override {
    if (stored.starts_with("mtp.")) return std::nullopt;
    return hf::renamed(stored, {{".attention_layer_norm.", ".input_layernorm."},
                                {".feedforward_layer_norm.", ".post_attention_layernorm."}});
  }
};

RHEA_REGISTER_HF_CONVERTER("olmo_hybrid", Converter);

}  // namespace
}  // namespace rhea::olmo_hybrid
