#include "rhea/models/common/hugging_face.h"

#include "rhea/models/olmo/options.h"

namespace rhea::olmo {
namespace {

struct Converter : HfConverter {
  std::vector<Counterpart> counterparts(const std::string& name, int64_t /*rows*/) const override {
    return {{hf::llama_name(hf::renamed(name, {{".post_attention_norm.", ".post_attention_layernorm."},
                                               {".post_ffn_norm.", ".post_feedforward_layernorm."}}))}};
  }

  static Json with_defaults(const Json& config, Json others) {
    hf::refuse_other_values(config, {{"attention_dropout", 0}, {"clip_qkv", nullptr}});
    others.update({{"rms_norm_eps", 1e-5}, {"attention_bias", false}});
    return hf::with_defaults(config, {50'304, 4096, 11'008, 32, 32}, others);
  }

  static Json read_shared(const Json& config) {
    return hf::merged(
        {hf::read_stream(config), hf::read_heads(config), {{"attention_bias", config.at("attention_bias")}}});
  }
};

struct Olmo2Converter final : Converter {
  Strings model_types() const override { return {"olmo2"}; }

  Json read_config(const Json& given) const override {
    const Json config = with_defaults(given, Json::object());
    return hf::merged({read_shared(config), hf::read_rope(config)});
  }

  Json write_config(const Value& model) const override {
    const auto o = Schema::read_known<Options>(model);
    hf::require_for_export("OLMo 2", {{!o.sliding_window, "model.sliding_window=null, or as model.name=olmo3"}});
    return hf::merged(
        {hf::write_sizes(o, "olmo2", "Olmo2"), hf::write_rope(o.rope), {{"attention_bias", o.attention_bias}}});
  }
};

struct Olmo3Converter final : Converter {
  Strings model_types() const override { return {"olmo3"}; }

  // With the old layout, transformers gives rope_theta only to the layers without a window.
  Json read_config(const Json& given) const override {
    const Json config = with_defaults(given, {{"sliding_window", 4096}, {"rope_theta", 5e5}});
    return hf::merged({read_shared(config), hf::read_two_ropes(config, 5e5),
                       hf::read_windows(config, [](int64_t layer) { return (layer + 1) % 4 == 0; })});
  }

  Json write_config(const Value& model) const override {
    const auto o = Schema::read_known<Options>(model);
    return hf::merged({hf::write_sizes(o, "olmo3", "Olmo3"),
                       hf::write_two_ropes(o.rope, o.sliding_rope),
                       hf::write_windows(o),
                       {{"attention_bias", o.attention_bias}}});
  }
};

RHEA_REGISTER_HF_CONVERTER("olmo2", Olmo2Converter);
RHEA_REGISTER_HF_CONVERTER("olmo3", Olmo3Converter);

}  // namespace
}  // namespace rhea::olmo
