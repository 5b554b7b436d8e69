#include "rhea/models/common/hybrid.h"

#include "rhea/models/common/hugging_face.h"

namespace rhea::hybrid {
namespace {

Shape attention_layers(const Json& config) {
  const Json types = config.value("layer_types", Json());
  if (types.is_array() && std::ssize(types) < hf::layers_of(config))
    throw InputError("layer_types has ", types.size(), " entries, but num_hidden_layers is ", hf::layers_of(config));
  const int64_t interval = std::max(config.at("full_attention_interval").get<int>(), 1);
  Shape layers;
  for (int64_t layer = 0; layer < hf::layers_of(config); ++layer) {
    const Json type =
        types.is_array() ? types.at(layer) : Json((layer + 1) % interval == 0 ? "full_attention" : "linear_attention");
    if (type != "linear_attention")
      hf::refuse_other_values({{"layer_types", type}}, {{"layer_types", "full_attention"}});
    if (type == "full_attention") layers.push_back(layer);
  }
  return layers;
}

}  // namespace

void Options::describe(Schema& s) {
  describe_stream(s);
  describe_layers(s, "attention; the others are recurrent");
  delta_net.describe(s);
  delta_net.norm_eps = norm_eps;
  s.field("attention_bias", attention_bias, "Biases on all of attention's projections");
  s.field("partial_rotary_factor", partial_rotary_factor, "The share of a head's channels that RoPE turns")
      .between(0, 1);
  s.require(rotated_channels() % 2 == 0 && (rotated_channels() > 0) == (partial_rotary_factor > 0),
            "partial_rotary_factor", "must be 0, or give a positive and even number of channels, but gives ",
            rotated_channels());
}

// hidden_act is the convolution's nonlinearity too.
Json read_config(const Json& config) {
  if (config.value("hidden_act", Json()) != "swish") hf::refuse_other_values(config, {{"hidden_act", "silu"}});
  hf::refuse_other_values(config, {{"attention_dropout", 0}});
  Json rope = hf::rope_map_of(config);
  const Json share = hf::value_or(rope, "partial_rotary_factor", config.at("partial_rotary_factor"));
  rope.erase("partial_rotary_factor");
  return hf::merged({hf::read_stream(config),
                     hf::read_heads(config),
                     hf::read_rope(hf::merged({config, {{"rope_scaling", rope}, {"partial_rotary_factor", 1}}})),
                     {{"partial_rotary_factor", share},
                      {"full_attention_layers", attention_layers(config)},
                      {"full_attention_interval", nullptr},
                      {"attention_bias", hf::value_or(config, "attention_bias", false)},
                      {"linear_key_heads", config.at("linear_num_key_heads")},
                      {"linear_value_heads", config.at("linear_num_value_heads")},
                      {"linear_key_dim", config.at("linear_key_head_dim")},
                      {"linear_value_dim", config.at("linear_value_head_dim")},
                      {"conv_taps", hf::value_or(config, "linear_conv_kernel_dim", 4)}}});
}

Json write_config(const Options& o, const std::string& model_type, const std::string& family) {
  hf::require_for_export(family, {{o.activation == Nonlinearity::kSilu, "model.activation=silu"}});
  Strings types;
  for (int64_t layer = 0; layer < o.n_layers; ++layer)
    types.emplace_back(o.has_full_attention(layer) ? "full_attention" : "linear_attention");
  return hf::merged({hf::write_sizes(o, model_type, family),
                     hf::write_rope(o.rope),
                     {{"layer_types", types},
                      {"attention_bias", o.attention_bias},
                      {"linear_num_key_heads", o.delta_net.key_heads},
                      {"linear_num_value_heads", o.delta_net.value_heads},
                      {"linear_key_head_dim", o.delta_net.key_size},
                      {"linear_value_head_dim", o.delta_net.value_size},
                      {"linear_conv_kernel_dim", o.delta_net.taps}}});
}

std::string their_name(const std::string& name) {
  return hf::renamed(name, {{".delta_net.", ".linear_attn."},
                            {".conv_q.weight", HfConverter::part_name(".conv1d.weight", 0)},
                            {".conv_k.weight", HfConverter::part_name(".conv1d.weight", 1)},
                            {".conv_v.weight", HfConverter::part_name(".conv1d.weight", 2)}});
}

int64_t size_in(const Json& config, const char* key) {
  const Json& size = config.at(key);
  if (!size.is_number_integer() || size < 1 || size > INT32_MAX)
    throw InputError(key, " must be a positive whole number, but is ", size.dump());
  return size;
}

Shape qkv_rows(const Json& config) {
  const auto rows = [&](const char* heads, const char* size) { return size_in(config, heads) * size_in(config, size); };
  const int64_t keys = rows("linear_num_key_heads", "linear_key_head_dim");
  return {keys, keys, rows("linear_num_value_heads", "linear_value_head_dim")};
}

}  // namespace rhea::hybrid
