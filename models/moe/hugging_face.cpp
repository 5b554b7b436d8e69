// Qwen3-MoE.
#include "rhea/models/llama/hugging_face.h"

#include "rhea/models/common/hugging_face.h"
#include "rhea/models/moe/options.h"

namespace rhea::moe {
namespace {

class Converter final : public llama::Converter {
 public:
  Strings model_types() const override { return {"qwen3_moe"}; }

  Json read_config(const Json& given) const override {
    const Json config = with_defaults(given);
    const int64_t interval = std::max(value_or(config, "decoder_sparse_step", 1).get<int>(), 1);
    const auto listed = value_or(config, "mlp_only_layers", Json::array()).get<Shape>();
    Shape dense;
    for (int64_t layer = 0; layer < hf::layers_of(config); ++layer) {
      if ((layer + 1) % interval != 0 || std::ranges::count(listed, layer) > 0) dense.push_back(layer);
    }
    return hf::merged({llama::Converter::read_config(config),
                       hf::read_softmax_router(config, 128, hf::layers_of(config) - std::ssize(dense)),
                       {{"moe_inter_dim", value_or(config, "moe_intermediate_size", 768)},
                        {"route_norm", value_or(config, "norm_topk_prob", false)},
                        {"dense_layers", dense}}});
  }

  Json write_config(const Value& model) const override {
    const auto o = Schema::read_known<Options>(model);
    auto conditions = hf::softmax_router_conditions(o.mixture);
    conditions.insert(conditions.begin(), {o.transformer.qk_norm, "model.qk_norm=true"});
    conditions.emplace_back(hf::has_one_window(o.transformer), "a model.sliding_window in all layers or in none");
    hf::require_for_export("Qwen3-MoE", conditions);

    int64_t sparse_layers = 0;
    for (int64_t layer = 0; layer < o.transformer.n_layers; ++layer) sparse_layers += o.is_dense(layer) ? 0 : 1;
    return hf::merged({sizes_of(o.transformer),
                       hf::write_softmax_router(o.mixture.router, sparse_layers),
                       {{"model_type", "qwen3_moe"},
                        {"architectures", Json::array({"Qwen3MoeForCausalLM"})},
                        {"num_experts", o.mixture.router.num_experts},
                        {"moe_intermediate_size", o.mixture.moe_inter_dim},
                        {"norm_topk_prob", o.mixture.router.route_norm},
                        {"decoder_sparse_step", 1},
                        {"mlp_only_layers", o.dense_layers}}});
  }

  std::vector<Counterpart> counterparts(const std::string& name, int64_t rows) const override {
    return hf::mixture_counterparts(name, rows);
  }
};

RHEA_REGISTER_HF_CONVERTER("moe", Converter);

}  // namespace
}  // namespace rhea::moe
