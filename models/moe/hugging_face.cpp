// Qwen3-MoE.
#include "rhea/models/llama/hugging_face.h"

#include "rhea/models/moe/options.h"

namespace rhea::moe {
namespace {

class Converter final : public llama::Converter {
 public:
  Strings model_types() const override { return {"qwen3_moe"}; }

  Json read_config(const Json& config) const override {
    constexpr int64_t kMostLayers = 4096;
    const int64_t layers = std::min(to_count(config.at("num_hidden_layers"), "num_hidden_layers"), kMostLayers);
    const int64_t interval = std::max(value_or(config, "decoder_sparse_step", 1).get<int>(), 1);
    const auto listed = value_or(config, "mlp_only_layers", Json::array()).get<Shape>();
    Shape dense;
    for (int64_t layer = 0; layer < layers; ++layer) {
      if ((layer + 1) % interval != 0 || std::ranges::count(listed, layer) > 0) dense.push_back(layer);
    }
    Json options = llama::Converter::read_config(config);
    options.update({{"num_experts", config.at(config.contains("num_experts") ? "num_experts" : "num_local_experts")},
                    {"top_k", config.at("num_experts_per_tok")},
                    {"moe_inter_dim", config.at("moe_intermediate_size")},
                    {"route_norm", value_or(config, "norm_topk_prob", false)},
                    {"balance_loss_coeff", value_or(config, "router_aux_loss_coef", 1e-3)},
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
    if (!needed.empty()) throw InputError("an export to Qwen3-MoE needs a model trained with ", join(needed));

    Json config = sizes_of(o.transformer);
    config.update({{"model_type", "qwen3_moe"},
                   {"architectures", Json::array({"Qwen3MoeForCausalLM"})},
                   {"num_experts", router.num_experts},
                   {"num_local_experts", router.num_experts},
                   {"num_experts_per_tok", router.top_k},
                   {"moe_intermediate_size", o.mixture.moe_inter_dim},
                   {"norm_topk_prob", router.route_norm},
                   {"router_aux_loss_coef", router.balance_loss_coeff},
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
