#include "rhea/models/common/hugging_face.h"

#include "rhea/models/mistral/options.h"

namespace rhea::mistral {
namespace {

Json read_dense_part(const Json& config) {
  hf::refuse_other_values(config, {{"attention_dropout", 0}});
  return hf::merged({hf::read_stream(config), hf::read_heads(config), hf::read_rope(config),
                     hf::read_windows(config, [](int64_t /*layer*/) { return false; })});
}

Json with_mistral_defaults(const Json& config, Json others) {
  others.update({{"num_key_value_heads", 8}, {"max_position_embeddings", 131'072}});
  return hf::with_defaults(config, {32'000, 4096, 14'336, 32, 32}, others);
}

/// transformers calls a model whose layers differ in their windows Ministral.
Json write_dense_part(const Options& o, const std::string& family) {
  Json config = hf::merged({hf::write_sizes(o, lowercase(family), family),
                            hf::write_rope(o.rope),
                            {{"sliding_window", nullptr}},
                            hf::write_windows(o)});
  if (family != "Ministral") config.erase("layer_types");
  return config;
}

struct MistralConverter final : HfConverter {
  Strings model_types() const override { return {"mistral", "ministral"}; }

  Json read_config(const Json& config) const override {
    return read_dense_part(with_mistral_defaults(config, {{"sliding_window", 4096}}));
  }

  Json write_config(const Value& model) const override {
    const auto o = Schema::read_known<Options>(model);
    return write_dense_part(o, hf::has_one_window(o) ? "Mistral" : "Ministral");
  }

  std::vector<Counterpart> counterparts(const std::string& name, int64_t /*rows*/) const override {
    return {{hf::llama_name(name)}};
  }
};

struct MixtralConverter final : HfConverter {
  Strings model_types() const override { return {"mixtral"}; }

  Json read_config(const Json& given) const override {
    Json config =
        with_mistral_defaults(given, {{"rope_theta", 1e6}, {"rms_norm_eps", 1e-5}, {"num_experts_per_tok", 2}});
    hf::refuse_other_values(config, {{"router_jitter_noise", 0}});
    config.erase("layer_types");  // transformers does not read them for Mixtral.
    return hf::merged({read_dense_part(config), hf::read_softmax_router(config, 8, hf::layers_of(config))});
  }

  Json write_config(const Value& model) const override {
    const auto o = Schema::read_known<MixtralOptions>(model);
    hf::Conditions conditions = hf::softmax_router_conditions(o.mixture());
    conditions.emplace_back(o.router.route_norm, "model.route_norm=true");
    conditions.emplace_back(hf::has_one_window(o.transformer), "a model.sliding_window in all layers or in none");
    hf::require_for_export("Mixtral", conditions);
    return hf::merged(
        {write_dense_part(o.transformer, "Mixtral"), hf::write_softmax_router(o.router, o.transformer.n_layers)});
  }

  std::vector<Counterpart> counterparts(const std::string& name, int64_t rows) const override {
    return hf::mixture_counterparts(name, rows, "block_sparse_moe", {"w1", "w3", "w2"});
  }

  /// transformers 5 can also save it under the names that it has in memory.
  std::optional<std::string> usual_name(const std::string& stored) const override {
    return hf::renamed(
        stored,
        {{".mlp.", ".block_sparse_moe."}, {".gate_proj.", ".w1."}, {".up_proj.", ".w3."}, {".down_proj.", ".w2."}});
  }
};

RHEA_REGISTER_HF_CONVERTER("mistral", MistralConverter);
RHEA_REGISTER_HF_CONVERTER("mixtral", MixtralConverter);

}  // namespace
}  // namespace rhea::mistral
