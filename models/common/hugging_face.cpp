#include "rhea/models/common/hugging_face.h"

namespace rhea::hf {
namespace {

/// Their name, and ours. An export writes the first that fits.
struct ActivationName {
  const char *theirs, *ours;
  Nonlinearity function;
};

constexpr std::array<ActivationName, 7> kActivations{{{"silu", "silu", Nonlinearity::kSilu},
                                                      {"swish", "silu", Nonlinearity::kSilu},
                                                      {"gelu", "gelu", Nonlinearity::kGelu},
                                                      {"gelu_pytorch_tanh", "gelu_tanh", Nonlinearity::kGeluTanh},
                                                      {"gelu_new", "gelu_tanh", Nonlinearity::kGeluTanh},
                                                      {"relu", "relu", Nonlinearity::kRelu},
                                                      {"relu2", "relu_squared", Nonlinearity::kReluSquared}}};

[[noreturn]] void refuse(const std::string& key, const Json& value) {
  throw InputError("rhea does not support ", key, ": ",
                   quote(value.is_string() ? value.get<std::string>() : value.dump()));
}

/// At even loads, transformers' balance loss is top_k for the whole model, and rhea's is 1 for each sparse layer.
double their_loss_over_ours(int64_t top_k, int64_t sparse_layers) {
  return static_cast<double>(top_k) / static_cast<double>(std::max<int64_t>(sparse_layers, 1));
}

}  // namespace

Json value_or(const Json& map, const char* key, const Json& fallback) {
  return map.contains(key) && !map[key].is_null() ? map[key] : fallback;
}

Json merged(const std::vector<Json>& maps) {
  Json all = Json::object();
  for (const Json& map : maps) all.update(map);
  return all;
}

Json with_defaults(const Json& config, const std::array<int64_t, 5>& sizes, const Json& others) {
  const Json whole{{"vocab_size", sizes[0]},          {"hidden_size", sizes[1]},
                   {"intermediate_size", sizes[2]},   {"num_hidden_layers", sizes[3]},
                   {"num_attention_heads", sizes[4]}, {"num_key_value_heads", nullptr},
                   {"max_position_embeddings", 2048}, {"sliding_window", nullptr}};
  return merged({whole, others, config});
}

void refuse_other_values(const Json& config, const Json& supported) {
  for (const auto& [key, value] : supported.items()) {
    if (value_or(config, key.c_str(), value) != value) refuse(key, config[key]);
  }
}

void require_for_export(std::string_view family, const Conditions& conditions) {
  Strings needed;
  for (const auto& [holds, option] : conditions) {
    if (!holds) needed.push_back(option);
  }
  if (!needed.empty()) throw InputError("an export to ", family, " needs a model trained with ", join(needed));
}

int64_t layers_of(const Json& config) {
  constexpr int64_t kMostLayers = 4096;
  return std::min(config.at("num_hidden_layers").get<int64_t>(), kMostLayers);
}

Json read_stream(const Json& config, const char* activation_key) {
  const Json activation = value_or(config, activation_key, "silu");
  const auto* known =
      std::ranges::find_if(kActivations, [&](const ActivationName& name) { return activation == name.theirs; });
  if (known == kActivations.end()) refuse(activation_key, activation);
  return {{"dim", config.at("hidden_size")},
          {"n_layers", config.at("num_hidden_layers")},
          {"n_heads", config.at("num_attention_heads")},
          {"vocab_size", config.at("vocab_size")},
          {"ffn_dim", config.at("intermediate_size")},
          {"norm_eps", value_or(config, "rms_norm_eps", 1e-6)},
          {"tie_embeddings", value_or(config, "tie_word_embeddings", false)},
          {"activation", known->ours}};
}

Json read_heads(const Json& config) {
  return {{"n_kv_heads", config.at("num_key_value_heads")}, {"head_dim", config.value("head_dim", Json())}};
}

Json write_sizes(const llama::Options& o, const std::string& model_type, const std::string& family,
                 const char* activation_key) {
  const auto* activation = std::ranges::find(kActivations, o.activation, &ActivationName::function);
  require_for_export(family, {{!o.logit_softcap, "model.logit_softcap=null"},
                              {activation != kActivations.end(), "a model.activation other than clamped_silu"}});
  return {{"model_type", model_type},
          {"architectures", Json::array({family + "ForCausalLM"})},
          {"hidden_size", o.dim},
          {"num_hidden_layers", o.n_layers},
          {"num_attention_heads", o.n_heads},
          {"num_key_value_heads", o.attention().kv_heads},
          {"head_dim", o.attention().head_size},
          {"vocab_size", o.vocab_size},
          {"intermediate_size", o.hidden_dim()},
          {activation_key, activation->theirs},
          {"rms_norm_eps", o.norm_eps},
          {"tie_word_embeddings", o.tie_embeddings},
          {"pad_token_id", nullptr}};
}

Json read_windows(const Json& config, const std::function<bool(int64_t layer)>& is_full) {
  const Json types = config.value("layer_types", Json());
  if (types.is_array() && std::ssize(types) < layers_of(config))
    throw InputError("layer_types has ", types.size(), " entries, but num_hidden_layers is ", layers_of(config));
  Shape full;
  for (int64_t layer = 0; layer < layers_of(config); ++layer) {
    const Json type =
        types.is_array() ? types.at(layer) : Json(is_full(layer) ? "full_attention" : "sliding_attention");
    if (type != "full_attention" && type != "sliding_attention") refuse("layer_types", type);
    if (type == "full_attention") full.push_back(layer);
  }
  const bool has_window = !config.at("sliding_window").is_null() && std::ssize(full) < layers_of(config);
  return {{"sliding_window", has_window ? config.at("sliding_window") : Json()},
          {"full_attention_layers", has_window ? full : Shape()},
          {"full_attention_interval", nullptr}};
}

Json write_windows(const llama::Options& o) {
  Strings types;
  for (int64_t layer = 0; layer < o.n_layers; ++layer)
    types.emplace_back(o.attention(layer).window ? "sliding_attention" : "full_attention");
  Json config{{"layer_types", types}};
  if (o.sliding_window && std::ranges::count(types, "sliding_attention") > 0)
    config["sliding_window"] = *o.sliding_window;
  return config;
}

bool has_one_window(const llama::Options& o) {
  const Json types = write_windows(o)["layer_types"];
  return std::count(types.begin(), types.end(), types[0]) == o.n_layers;
}

// transformers adds its balance loss only with output_router_logits. With that set it cannot generate from a padded
// batch, so an export leaves it off, and has a key of its own to say that the loss was used.
constexpr const char* kUsedBalanceLoss = "trained_with_router_aux_loss";

Json read_softmax_router(const Json& config, const Json& experts, int64_t sparse_layers) {
  const int64_t top_k = config.at("num_experts_per_tok");
  const bool has_balance_loss =
      value_or(config, "output_router_logits", false) == true || value_or(config, kUsedBalanceLoss, false) == true;
  const double coefficient = has_balance_loss ? value_or(config, "router_aux_loss_coef", 1e-3).get<double>() : 0;
  return {{"num_experts", value_or(config, "num_experts", value_or(config, "num_local_experts", experts))},
          {"top_k", top_k},
          {"balance_loss_coeff", coefficient * their_loss_over_ours(top_k, sparse_layers)},
          {"load_balance_coeff", 0},
          {"num_shared_experts", 0}};
}

Conditions softmax_router_conditions(const MixtureOptions& mixture) {
  const RouterOptions& router = mixture.router;
  return {{!router.sigmoid, "model.score_func=softmax"},
          {router.route_scale == 1, "model.route_scale=1"},
          {router.load_balance_coeff == 0, "model.load_balance_coeff=0"},
          {mixture.num_shared_experts == 0, "model.num_shared_experts=0"},
          {router.num_limited_groups == router.num_expert_groups, "model.num_expert_groups=1"}};
}

Json write_softmax_router(const RouterOptions& router, int64_t sparse_layers) {
  return {{"num_local_experts", router.num_experts},
          {"num_experts_per_tok", router.top_k},
          {"router_aux_loss_coef", router.balance_loss_coeff / their_loss_over_ours(router.top_k, sparse_layers)},
          {"output_router_logits", false},
          {kUsedBalanceLoss, router.balance_loss_coeff > 0}};
}

std::string renamed(std::string name, Renames renames) {
  for (const auto& [from, to] : renames) {
    if (const size_t place = name.find(from); place != std::string::npos) name.replace(place, from.size(), to);
  }
  return name;
}

std::string llama_name(const std::string& name) {
  if (name == "output.weight") return "lm_head.weight";
  return "model." + renamed(name, {{"tok_embeddings.", "embed_tokens."},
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
                                   {".w2.", ".down_proj."}});
}

std::vector<HfConverter::Counterpart> mixture_counterparts(const std::string& name, int64_t rows,
                                                           std::string_view module, const Strings& matrices) {
  if (name.ends_with(".expert_bias")) return {};
  const std::string theirs = renamed(llama_name(name), {{".moe.", str(".", module, ".")}, {".router.", "."}});
  const bool is_gate_up = name.ends_with(".experts.w13");
  if (!is_gate_up && !name.ends_with(".experts.w2")) return {{theirs}};
  const std::string experts = theirs.substr(0, theirs.rfind('.') + 1);
  std::vector<HfConverter::Counterpart> all;
  all.reserve(rows);
  for (int64_t i = 0; i < rows; ++i)
    all.push_back({str(experts, is_gate_up ? i / 2 : i, ".", matrices[is_gate_up ? i % 2 : 2], ".weight"), i});
  return all;
}

}  // namespace rhea::hf
