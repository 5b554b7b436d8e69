// Qwen3.5, dense or with experts. Of a model with images it takes the text model. Qwen3-Next differs only in how its
// files join the recurrent layers' projections, and is exported as a Qwen3.5.
#include "rhea/models/common/hugging_face.h"

#include "rhea/models/qwen3_5/options.h"

namespace rhea::qwen3_5 {
namespace {

Shape layers_without_experts(const Json& config) {
  const int64_t interval = std::max(hf::value_or(config, "decoder_sparse_step", 1).get<int>(), 1);
  const auto listed = hf::value_or(config, "mlp_only_layers", Json::array()).get<Shape>();
  Shape dense;
  for (int64_t layer = 0; layer < hf::layers_of(config); ++layer) {
    if ((layer + 1) % interval != 0 || std::ranges::count(listed, layer) > 0) dense.push_back(layer);
  }
  return dense;
}

struct Converter final : HfConverter {
  Strings model_types() const override {
    return {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen3_5", "qwen3_5_moe"};
  }

  Json text_config(const Json& given) const override {
    const std::string type = given.at("model_type");
    const bool is_next = type == "qwen3_next", is_dense = !is_next && !type.starts_with("qwen3_5_moe");
    const Json text = is_next || type.ends_with("_text") ? given : hf::value_or(given, "text_config", Json::object());
    using Sizes = std::array<int64_t, 5>;
    Json config = hf::with_defaults(text,
                                    is_dense  ? Sizes{248'320, 4096, 12'288, 32, 16}
                                    : is_next ? Sizes{151'936, 2048, 5632, 48, 16}
                                              : Sizes{248'320, 2048, 512, 40, 16},
                                    {{"num_key_value_heads", is_dense ? 4 : 2},
                                     {"head_dim", 256},
                                     {"max_position_embeddings", 32'768},
                                     {"partial_rotary_factor", 0.25},
                                     {"full_attention_interval", 4},
                                     {"linear_num_key_heads", 16},
                                     {"linear_num_value_heads", 32},
                                     {"linear_key_head_dim", 128},
                                     {"linear_value_head_dim", 128},

                                     {"num_experts", is_next ? 512 : 256},
                                     {"num_experts_per_tok", is_next ? 10 : 8}});
    config["model_type"] = type;
    if (given.value("tie_word_embeddings", Json()) == true) config["tie_word_embeddings"] = true;
    if (is_dense) config["num_experts"] = 0;
    if (!is_next) config.update({{"norm_topk_prob", true}, {"decoder_sparse_step", 1}, {"mlp_only_layers", nullptr}});
    return config;
  }

  Json read_config(const Json& given) const override {
    const Json config = text_config(given);
    Json options = hybrid::read_config(config);
    options["use_experts"] = config.at("num_experts") > 0;
    if (options["use_experts"] == false) return options;
    const Shape dense = layers_without_experts(config);
    options.update(hf::read_softmax_router(config, {}, hf::layers_of(config) - std::ssize(dense)));
    options.erase("num_shared_experts");
    return hf::merged({options,
                       {{"moe_inter_dim", hf::value_or(config, "moe_intermediate_size", 512)},
                        {"shared_expert_dim", hf::value_or(config, "shared_expert_intermediate_size", 512)},
                        {"route_norm", hf::value_or(config, "norm_topk_prob", true)},
                        {"dense_layers", dense}}});
  }

  Json write_config(const Value& model) const override {
    const auto o = Schema::read_known<Options>(model);
    Json config = o.use_experts ? hybrid::write_config(o.transformer, "qwen3_5_moe_text", "Qwen3_5Moe")
                                : hybrid::write_config(o.transformer, "qwen3_5_text", "Qwen3_5");
    config["partial_rotary_factor"] = o.transformer.partial_rotary_factor;
    hf::Conditions conditions{{o.transformer.delta_net.max_beta == 1, "model.max_beta=1"}};
    if (o.use_experts) {
      std::ranges::copy(hf::softmax_router_conditions(o.mixture), std::back_inserter(conditions));
      conditions.insert(conditions.end(), {{o.mixture.router.route_norm, "model.route_norm=true"},
                                           {o.dense_layers.empty(), "model.dense_layers=[]"}});
      config = hf::merged({config,
                           hf::write_softmax_router(o.mixture.router, o.transformer.n_layers),
                           {{"num_experts", o.mixture.router.num_experts},
                            {"moe_intermediate_size", o.mixture.moe_inter_dim},
                            {"shared_expert_intermediate_size", o.mixture.gated_shared_dim}}});
    }
    hf::require_for_export(o.use_experts ? "Qwen3_5Moe" : "Qwen3_5", conditions);
    return config;
  }

  std::vector<Counterpart> counterparts(const std::string& name, int64_t rows) const override {
    const std::string qkv = "delta_net.in_proj_qkv.weight";
    const std::string theirs = hf::renamed(name, {{"delta_net.wq.weight", part_name(qkv, 0)},
                                                  {"delta_net.wk.weight", part_name(qkv, 1)},
                                                  {"delta_net.wv.weight", part_name(qkv, 2)},
                                                  {"delta_net.wz.", "delta_net.in_proj_z."},
                                                  {"delta_net.wa.", "delta_net.in_proj_a."},
                                                  {"delta_net.wb.", "delta_net.in_proj_b."},
                                                  {"delta_net.wo.", "delta_net.out_proj."},
                                                  {".shared_experts.", ".shared_expert."},
                                                  {".shared_gate.", ".shared_expert_gate."}});
    const bool is_gate = theirs.find(".attention.wg.") != std::string::npos;
    if (is_gate || theirs.find(".attention.wq.") != std::string::npos)
      return {{part_name(hf::llama_name(hf::renamed(theirs, {{".wg.", ".wq."}})), is_gate ? 1 : 0)}};
    return hf::mixture_counterparts(hybrid::their_name(theirs), rows);
  }

  // Attention has each head's queries and then its gates. Qwen3-Next has all that belongs to one key head together.
  Storage storage(const std::string& name, const Json& given) const override {
    const bool is_flat = name.ends_with(".in_proj_qkv.weight") || name.ends_with(".linear_attn.conv1d.weight");
    const bool is_query = name.ends_with(".q_proj.weight") || name.ends_with(".q_proj.bias");
    const bool is_qkvz = name.ends_with(".in_proj_qkvz.weight");
    if (!usual_name(name) || !(is_flat || is_query || is_qkvz || name.ends_with(".in_proj_ba.weight"))) return {};
    const Json config = text_config(given);
    const Shape rows = hybrid::qkv_rows(config);
    if (is_flat) return {.part_rows = rows};
    if (is_query) return {.part_rows = Shape(2, hybrid::size_in(config, "head_dim"))};
    const int64_t heads = hybrid::size_in(config, "linear_num_key_heads");
    if (is_qkvz) return {.part_rows = {rows[0] / heads, rows[1] / heads, rows[2] / heads, rows[2] / heads}};
    return {.part_rows = Shape(2, hybrid::size_in(config, "linear_num_value_heads") / heads)};
  }

  std::optional<std::string> usual_name(const std::string& stored) const override {
    if (stored.starts_with("mtp.") || stored.starts_with("model.visual.")) return std::nullopt;
    return hf::renamed(stored, {{"language_model.", ""},
                                {part_name("in_proj_qkvz.weight", 3), "in_proj_z.weight"},
                                {"in_proj_qkvz.", "in_proj_qkv."},
                                {part_name("in_proj_ba.weight", 0), "in_proj_b.weight"},
                                {part_name("in_proj_ba.weight", 1), "in_proj_a.weight"}});
  }
};

RHEA_REGISTER_HF_CONVERTER("qwen3_5", Converter);

}  // namespace
}  // namespace rhea::qwen3_5
