// Qwen3-MoE.
#include "rhea/models/llama/hugging_face.h"

#include "rhea/models/moe/options.h"

namespace rhea::moe {
namespace {

/// At even loads, transformers' balance loss is top_k for the whole model, and rhea's is 1 for each sparse layer.
/// transformers adds it only with output_router_logits.
double their_loss_over_ours(int64_t top_k, int64_t sparse_layers) {
  return static_cast<double>(top_k) / static_cast<double>(std::max<int64_t>(sparse_layers, 1));
}

class Converter final : public llama::Converter {
 public:
  Strings model_types() const override { return {"qwen3_moe"}; }

  Json read_config(const Json& given) const override {
    const Json config = with_defaults(given);
    constexpr int64_t kMostLayers = 4096;
    const int64_t layers = std::min(config.at("num_hidden_layers").get<int64_t>(), kMostLayers);
    const int64_t interval = std::max(value_or(config, "decoder_sparse_step", 1).get<int>(), 1);
    const auto listed = value_or(config, "mlp_only_layers", Json::array()).get<Shape>();
    Shape dense;
    for (int64_t layer = 0; layer < layers; ++layer) {
      if ((layer + 1) % interval != 0 || std::ranges::count(listed, layer) > 0) dense.push_back(layer);
    }
    const int top_k = value_or(config, "num_experts_per_tok", 8);
    const bool has_balance_loss = value_or(config, "output_router_logits", false) == true;
    const double coefficient = has_balance_loss ? value_or(config, "router_aux_loss_coef", 1e-3).get<double>() : 0;
    Json options = llama::Converter::read_config(config);
    options.update({{"num_experts", value_or(config, "num_experts", value_or(config, "num_local_experts", 128))},
                    {"top_k", top_k},
                    {"moe_inter_dim", value_or(config, "moe_intermediate_size", 768)},
                    {"route_norm", value_or(config, "norm_topk_prob", false)},
                    {"balance_loss_coeff", coefficient * their_loss_over_ours(top_k, layers - std::ssize(dense))},
                    {"load_balance_coeff", 0},
                    {"num_shared_experts", 0},
                    {"dense_layers", dense}});
    return options;
  }

  Json write_config(const Value& model) const override {
    const auto o = Schema::read_known<Options>(model);
    const RouterOptions& router = o.mixture.router;
    Strings needed;
    if (!o.transformer.qk_norm) needed.emplace_back("model.qk_norm=true");
    if (router.sigmoid) needed.emplace_back("model.score_func=softmax");
    if (router.route_scale != 1) needed.emplace_back("model.route_scale=1");
    if (router.load_balance_coeff != 0) needed.emplace_back("model.load_balance_coeff=0");
    if (o.mixture.num_shared_experts != 0) needed.emplace_back("model.num_shared_experts=0");
    if (o.transformer.sliding_window && !o.transformer.full_attention_layers.empty())
      needed.emplace_back("model.full_attention_layers=[]");
    if (!needed.empty()) throw InputError("an export to Qwen3-MoE needs a model trained with ", join(needed));

    int64_t sparse_layers = 0;
    for (int64_t layer = 0; layer < o.transformer.n_layers; ++layer) sparse_layers += o.is_dense(layer) ? 0 : 1;
    Json config = sizes_of(o.transformer);
    config.update(
        {{"model_type", "qwen3_moe"},
         {"architectures", Json::array({"Qwen3MoeForCausalLM"})},
         {"num_experts", router.num_experts},
         {"num_local_experts", router.num_experts},
         {"num_experts_per_tok", router.top_k},
         {"moe_intermediate_size", o.mixture.moe_inter_dim},
         {"norm_topk_prob", router.route_norm},
         {"router_aux_loss_coef", router.balance_loss_coeff / their_loss_over_ours(router.top_k, sparse_layers)},
         {"output_router_logits", router.balance_loss_coeff > 0},
         {"decoder_sparse_step", 1},
         {"mlp_only_layers", o.dense_layers}});
    return config;
  }

  std::vector<Counterpart> counterparts(const std::string& name, int64_t rows) const override {
    const size_t place = name.find(".moe.");
    if (place == std::string::npos) return llama::Converter::counterparts(name, rows);
    const std::string mlp = str("model.", name.substr(0, place), ".mlp.");
    if (name.ends_with(".expert_bias")) return {};
    if (name.ends_with(".gate.weight")) return {{mlp + "gate.weight"}};
    const Strings matrices = name.ends_with(".w13") ? Strings{"gate", "up"} : Strings{"down"};
    std::vector<Counterpart> all;
    all.reserve(rows);
    for (int64_t i = 0; i < rows; ++i)
      all.push_back({str(mlp, "experts.", i / matrices.size(), ".", matrices[i % matrices.size()], "_proj.weight"), i});
    return all;
  }
};

RHEA_REGISTER_HF_CONVERTER("moe", Converter);

}  // namespace
}  // namespace rhea::moe
