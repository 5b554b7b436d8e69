#include "rhea/models/common/hugging_face.h"

#include <charconv>

#include "rhea/models/deepseek_v3/options.h"

namespace rhea::deepseek_v3 {
namespace {

/// Their keys that are ours under another name.
const hf::Renames kKeys{{"moe_intermediate_size", "moe_inter_dim"},
                        {"n_routed_experts", "num_experts"},
                        {"n_shared_experts", "num_shared_experts"},
                        {"num_experts_per_tok", "top_k"},
                        {"n_group", "num_expert_groups"},
                        {"topk_group", "num_limited_groups"},
                        {"routed_scaling_factor", "route_scale"},
                        {"norm_topk_prob", "route_norm"},
                        {"first_k_dense_replace", "n_dense_layers"},
                        {"num_nextn_predict_layers", "n_mtp_layers"},
                        {"q_lora_rank", "q_lora_rank"},
                        {"kv_lora_rank", "kv_lora_rank"},
                        {"qk_nope_head_dim", "qk_nope_head_dim"},
                        {"qk_rope_head_dim", "qk_rope_head_dim"},
                        {"v_head_dim", "v_head_dim"},
                        {"rope_interleave", "rope_interleave"}};

struct Converter final : HfConverter {
  Strings model_types() const override { return {"deepseek_v3"}; }

  // transformers has no balance loss, and never moves the routers' biases.
  Json read_config(const Json& given) const override {
    const Json config = hf::with_defaults(given, {129'280, 7168, 18'432, 61, 128},
                                          {{"moe_intermediate_size", 2048},
                                           {"n_routed_experts", hf::value_or(given, "num_local_experts", 256)},
                                           {"n_shared_experts", 1},
                                           {"num_experts_per_tok", 8},
                                           {"n_group", 8},
                                           {"topk_group", 4},
                                           {"routed_scaling_factor", 2.5},
                                           {"norm_topk_prob", true},
                                           {"first_k_dense_replace", 3},
                                           {"num_nextn_predict_layers", hf::value_or(given, "num_mtp_layers", 1)},
                                           {"q_lora_rank", 1536},
                                           {"kv_lora_rank", 512},
                                           {"qk_nope_head_dim", 128},
                                           {"qk_rope_head_dim", 64},
                                           {"v_head_dim", 128},
                                           {"rope_interleave", true},
                                           {"max_position_embeddings", 4096}});
    hf::refuse_other_values(config, {{"attention_bias", false},
                                     {"attention_dropout", 0},
                                     {"scoring_func", "sigmoid"},
                                     {"topk_method", "noaux_tc"},
                                     {"moe_layer_freq", 1},
                                     {"num_key_value_heads", config.at("num_attention_heads")}});
    Json options = hf::merged({hf::read_stream(config),
                               hf::read_rope(config),
                               {{"score_func", "sigmoid"},
                                {"balance_loss_coeff", 0},
                                {"load_balance_coeff", 0},
                                {"mscale_all_dim", hf::value_or(hf::rope_map_of(config), "mscale_all_dim", 0)}}});
    for (const auto& [theirs, ours] : kKeys) options[ours] = config.at(theirs);
    return options;
  }

  /// transformers neither makes nor saves the layers of multi-token prediction.
  void fit_to_weights(Json& model, const std::function<bool(const std::string&)>& has) const override {
    if (!has(str("model.layers.", model.at("n_layers").dump(), ".eh_proj.weight"))) model["n_mtp_layers"] = 0;
  }

  /// Those layers come after the others, and a run may drop them or add some.
  bool is_optional(const std::string& name, const Json& config) const override {
    constexpr std::string_view kLayers = "model.layers.";
    int64_t layer = 0;
    if (name.starts_with(kLayers)) std::from_chars(name.data() + kLayers.size(), name.data() + name.size(), layer);
    return layer >= hf::value_or(config, "num_hidden_layers", 61);
  }

  Json write_config(const Value& model) const override {
    const auto o = Schema::read_known<Options>(model);
    const RouterOptions& router = o.mixture.router;
    hf::require_for_export("DeepSeek-V3", {{router.sigmoid, "model.score_func=sigmoid"},
                                           {o.mixture.num_shared_experts > 0, "model.num_shared_experts=1 or more"}});
    Json config = hf::merged({hf::write_sizes(o, "deepseek_v3", "DeepseekV3"), hf::write_rope(o.rope)});
    for (const auto& [theirs, ours] : kKeys)
      config[theirs] = Json::parse(model.at(ours).kind == Value::Kind::kNull ? "null" : model.at(ours).text);
    config["routed_scaling_factor"] = router.route_scale;
    if (config.contains("rope_scaling") && o.mscale_all_dim != 0)
      config["rope_scaling"]["mscale_all_dim"] = config["rope_parameters"]["mscale_all_dim"] = o.mscale_all_dim;
    return config;
  }

  std::vector<Counterpart> counterparts(const std::string& name, int64_t rows) const override {
    return hf::mixture_counterparts(hf::renamed(name, {{".expert_bias", ".gate.e_score_correction_bias"},
                                                       {".wq_a.", ".q_a_proj."},
                                                       {".q_norm.", ".q_a_layernorm."},
                                                       {".wq_b.", ".q_b_proj."},
                                                       {".wkv_a.", ".kv_a_proj_with_mqa."},
                                                       {".kv_norm.", ".kv_a_layernorm."},
                                                       {".wkv_b.", ".kv_b_proj."}}),
                                    rows);
  }

  /// Each layer of multi-token prediction stores a copy of the embedding and of the head.
  std::optional<std::string> usual_name(const std::string& stored) const override {
    const bool is_copy = stored.find("layers.") != std::string::npos &&
                         (stored.ends_with(".embed_tokens.weight") || stored.ends_with(".shared_head.head.weight"));
    return is_copy ? std::nullopt : std::optional(stored);
  }

  Storage storage(const std::string& name, const Json& config) const override {
    Storage storage{.stays_fp32 = name.ends_with(".e_score_correction_bias")};
    if (name != "model.embed_tokens.weight" && name != "lm_head.weight") return storage;
    for (int64_t k = 0; k < hf::value_or(config, "num_nextn_predict_layers", 0); ++k) {
      const std::string layer = str("model.layers.", hf::layers_of(config) + k);
      if (name != "lm_head.weight") storage.copies.push_back(layer + ".embed_tokens.weight");
      if (name == "lm_head.weight" || config.value("tie_word_embeddings", Json()) == true)
        storage.copies.push_back(layer + ".shared_head.head.weight");
    }
    return storage;
  }
};

RHEA_REGISTER_HF_CONVERTER("deepseek_v3", Converter);

}  // namespace
}  // namespace rhea::deepseek_v3
