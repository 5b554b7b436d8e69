// RoPE's keys in config.json.
#include "rhea/models/common/hugging_face.h"

namespace rhea::hf {
namespace {

using ScalingType = RopeOptions::ScalingType;

constexpr const char* kOriginalLength = "original_max_position_embeddings";

std::string type_of(const Json& rope) { return value_or(rope, "rope_type", value_or(rope, "type", "default")); }

Json read_rope_scaling(const Json& config, Json rope) {
  for (const Json given = rope; const auto& [key, value] : given.items()) {
    if (value.is_null() && key != "truncate") rope.erase(key);
  }
  const std::string type = type_of(rope);
  const Json& length = config.at("max_position_embeddings");
  // A user who turns scaling on gets the source's length as the original one, as in transformers.
  Json scaling{{kOriginalLength, config.value(kOriginalLength, rope.value(kOriginalLength, length))}};
  if (type == "default") return merged({scaling, {{"factor", 1}}});
  scaling["rope_type"] = type;
  if (type == "linear") return merged({scaling, {{"factor", rope.at("factor")}}});
  // Where it turns every channel, "proportional" is linear.
  if (type == "proportional")
    return merged({scaling, {{"rope_type", "linear"}, {"factor", rope.value("factor", 1.0)}}});
  if (type == "dynamic") return merged({scaling, {{"factor", rope.at("factor")}, {kOriginalLength, length}}});
  if (type == "llama3") {
    for (const char* key : {"factor", "low_freq_factor", "high_freq_factor"}) scaling[key] = rope.at(key);
    return scaling;
  }
  const double factor = rope.value("factor", length.get<double>() / scaling[kOriginalLength].get<double>());
  if (type == "longrope") {
    scaling["factor"] = std::max(factor, 1.0);
    for (const char* key : {"short_factor", "long_factor"}) scaling[key] = rope.at(key);
    scaling["attention_factor"] = rope.value("attention_factor", Json());
    return scaling;
  }
  if (type != "yarn")
    throw InputError("its RoPE scaling is ", quote(type),
                     "; rhea has default, linear, llama3, yarn, dynamic and longrope");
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
  if (o.scaling_type == ScalingType::kLongRope) {
    Json rope{{"rope_type", "longrope"},
              {"factor", s.factor},
              {kOriginalLength, s.original_max_position_embeddings},
              {"short_factor", o.long_rope.short_factor},
              {"long_factor", o.long_rope.long_factor}};
    if (o.yarn.attention_factor) rope["attention_factor"] = *o.yarn.attention_factor;
    return rope;
  }
  if (o.scaling_type == ScalingType::kDynamic) return {{"rope_type", "dynamic"}, {"factor", s.factor}};
  if (s.factor == 1) return {{"rope_type", "default"}};
  if (o.scaling_type == ScalingType::kLinear) return {{"rope_type", "linear"}, {"factor", s.factor}};
  return {{"rope_type", "llama3"},
          {"factor", s.factor},
          {kOriginalLength, s.original_max_position_embeddings},
          {"low_freq_factor", s.low_freq_factor},
          {"high_freq_factor", s.high_freq_factor}};
}

Json read_rope_map(const Json& config, const Json& rope, const Json& default_theta) {
  // Without scaling, transformers turns every channel in these families, whatever partial_rotary_factor says.
  if (type_of(rope) != "default") {
    for (const Json& map : {config, rope}) refuse_other_values(map, {{"partial_rotary_factor", 1}});
  }
  refuse_other_values(rope, {{"llama_4_scaling_beta", 0}});
  return {{"rope_theta", value_or(rope, "rope_theta", default_theta)},
          {"rope_scaling", read_rope_scaling(config, rope)}};
}

Json write_rope_map(const RopeOptions& o) {
  Json rope = write_rope_scaling(o);
  rope["rope_theta"] = o.theta;
  return rope;
}

}  // namespace

Json rope_map_of(const Json& config) {
  const Json old = value_or(config, "rope_scaling", Json::object());
  return old.empty() ? value_or(config, "rope_parameters", Json::object()) : old;
}

Json read_rope(const Json& config) {
  return read_rope_map(config, rope_map_of(config), value_or(config, "rope_theta", 10'000));
}

// Old readers know only rope_theta and rope_scaling; new ones let rope_scaling replace rope_parameters.
Json write_rope(const RopeOptions& rope) {
  Json config{{"rope_theta", rope.theta}, {"rope_parameters", write_rope_map(rope)}};
  if (config["rope_parameters"]["rope_type"] == "default") return config;
  config["rope_scaling"] = config["rope_parameters"];
  // Dynamic scaling takes its original length from this key.
  const double stretch = rope.scaling_type == ScalingType::kDynamic ? 1 : rope.scaling.factor;
  config["max_position_embeddings"] =
      std::llround(stretch * static_cast<double>(rope.scaling.original_max_position_embeddings));
  return config;
}

Json read_two_ropes(const Json& config, const Json& sliding_theta) {
  const Json maps = value_or(config, "rope_parameters", Json::object());
  if (!maps.empty() && !maps.contains("full_attention") && !maps.contains("sliding_attention"))
    throw InputError("this family's rope_parameters must be given under full_attention and sliding_attention");
  Json full = value_or(maps, "full_attention", Json::object());
  Json sliding = value_or(maps, "sliding_attention", Json::object());
  if (const Json old = value_or(config, "rope_scaling", Json::object()); !old.empty()) {
    full.erase("rope_type");
    full.update(old);
  }
  for (Json* map : {&full, &sliding}) map->erase("truncate");  // transformers does not read it here.
  Json options = read_rope_map(config, full, config.at("rope_theta"));
  options["sliding_rope"] = read_rope_map(config, sliding, sliding_theta);
  return options;
}

Json write_two_ropes(const RopeOptions& full, const RopeOptions& sliding) {
  const bool has_one_length =
      sliding.scaling_type != ScalingType::kDynamic ||
      (full.scaling_type == ScalingType::kDynamic &&
       full.scaling.original_max_position_embeddings == sliding.scaling.original_max_position_embeddings);
  require_for_export(
      "a model with two RoPEs",
      {{full.yarn.truncate, "model.rope_scaling.truncate=true"},
       {sliding.yarn.truncate, "model.sliding_rope.rope_scaling.truncate=true"},
       {has_one_length, "dynamic scaling from one original length in both, if model.sliding_rope has it"}});
  Json config = write_rope(full);
  config["rope_parameters"] = {{"full_attention", write_rope_map(full)},
                               {"sliding_attention", write_rope_map(sliding)}};
  return config;
}

}  // namespace rhea::hf
