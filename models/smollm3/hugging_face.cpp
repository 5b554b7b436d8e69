#include "rhea/models/common/hugging_face.h"

#include "rhea/models/smollm3/options.h"

namespace rhea::smollm3 {
namespace {

/// In their no_rope_layers, 1 means that a layer does have RoPE.
struct Converter final : HfConverter {
  Strings model_types() const override { return {"smollm3"}; }

  Json read_config(const Json& given) const override {
    const Json config = hf::with_defaults(given, {128'256, 2048, 11'008, 36, 16},
                                          {{"num_key_value_heads", 4},
                                           {"max_position_embeddings", 32'768},
                                           {"rope_theta", 2e6},
                                           {"tie_word_embeddings", true}});
    hf::refuse_other_values(config, {{"attention_dropout", 0}});
    const Json listed = config.value("no_rope_layers", Json());
    const int64_t interval = std::max(hf::value_or(config, "no_rope_layer_interval", 4).get<int>(), 1);
    const auto has_rope = [&](int64_t layer) {
      return listed.is_array() ? listed.at(layer) != 0 : (layer + 1) % interval != 0;
    };
    Shape without_rope;
    for (int64_t layer = 0; layer < hf::layers_of(config); ++layer) {
      if (!has_rope(layer)) without_rope.push_back(layer);
    }
    const bool has_window = config.value("use_sliding_window", Json()) == true;
    const Json bias = hf::value_or(config, "attention_bias", false);
    return hf::merged({hf::read_stream(config),
                       hf::read_heads(config),
                       hf::read_rope(config),
                       hf::read_windows(config, [&](int64_t layer) { return !has_window || has_rope(layer); }),
                       {{"layers_without_rope", without_rope},
                        {"no_rope_interval", nullptr},
                        {"qkv_bias", bias},
                        {"attention_output_bias", bias},
                        {"mlp_bias", hf::value_or(config, "mlp_bias", false)}}});
  }

  Json write_config(const Value& model) const override {
    const auto o = Schema::read_known<Options>(model);
    hf::require_for_export(
        "SmolLM3", {{!o.qk_norm, "model.qk_norm=false"},
                    {o.qkv_bias == o.attention_output_bias, "model.qkv_bias equal to model.attention_output_bias"}});
    Shape with_rope;
    for (int64_t layer = 0; layer < o.n_layers; ++layer) with_rope.push_back(o.has_rope(layer) ? 1 : 0);
    return hf::merged({hf::write_sizes(o, "smollm3", "SmolLM3"),
                       hf::write_rope(o.rope),
                       hf::write_windows(o),
                       {{"no_rope_layers", with_rope},
                        {"use_sliding_window", o.sliding_window.has_value()},
                        {"attention_bias", o.qkv_bias},
                        {"mlp_bias", o.mlp_bias}}});
  }

  std::vector<Counterpart> counterparts(const std::string& name, int64_t /*rows*/) const override {
    return {{hf::llama_name(name)}};
  }
};

RHEA_REGISTER_HF_CONVERTER("smollm3", Converter);

}  // namespace
}  // namespace rhea::smollm3
