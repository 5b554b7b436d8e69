#include "rhea/models/common/hugging_face.h"

#include <ATen/ATen.h>

#include "rhea/models/gpt_oss/options.h"

namespace rhea::gpt_oss {
namespace {

struct Converter final : HfConverter {
  Strings model_types() const override { return {"gpt_oss"}; }

  Json read_config(const Json& given) const override {
    Json config = hf::with_defaults(given, {201'088, 2880, 2880, 36, 64},
                                    {{"num_key_value_heads", 8},
                                     {"head_dim", 64},
                                     {"sliding_window", 128},
                                     {"max_position_embeddings", 131'072},
                                     {"rms_norm_eps", 1e-5},
                                     {"rope_theta", 150'000},
                                     {"num_experts_per_tok", 4},
                                     {"attention_bias", true}});
    hf::refuse_other_values(
        config, {{"attention_dropout", 0}, {"swiglu_limit", 7}, {"swiglu_alpha", 1.702}, {"hidden_act", "silu"}});
    config["rope_parameters"] = hf::value_or(
        config, "rope_parameters",
        {{"rope_type", "yarn"}, {"factor", 32}, {"truncate", false}, {"original_max_position_embeddings", 4096}});
    return hf::merged({hf::read_stream(config),
                       hf::read_heads(config),
                       hf::read_rope(config),
                       hf::read_windows(config, [](int64_t layer) { return layer % 2 == 1; }),
                       hf::read_softmax_router(config, 128, hf::layers_of(config)),
                       {{"activation", "clamped_silu"}, {"attention_bias", config.at("attention_bias")}}});
  }

  Json write_config(const Value& model) const override {
    auto o = Schema::read_known<Options>(model);
    hf::Conditions conditions = hf::softmax_router_conditions(o.mixture());
    conditions.emplace_back(o.router.route_norm, "model.route_norm=true");
    conditions.emplace_back(o.activation == Nonlinearity::kClampedSilu, "model.activation=clamped_silu");
    hf::require_for_export("gpt-oss", conditions);
    o.activation = Nonlinearity::kSilu;  // What their hidden_act says.
    return hf::merged({hf::write_sizes(o, "gpt_oss", "GptOss"),
                       hf::write_rope(o.rope),
                       hf::write_windows(o),
                       hf::write_softmax_router(o.router, o.n_layers),
                       {{"attention_bias", o.attention_bias}}});
  }

  std::vector<Counterpart> counterparts(const std::string& name, int64_t /*rows*/) const override {
    if (name.ends_with(".expert_bias")) return {};
    return {{hf::renamed(
        hf::llama_name(name),
        {{".moe.", ".mlp."}, {".router.gate.", ".router."}, {".w13", ".gate_up_proj"}, {".w2", ".down_proj"}})}};
  }

  // Their experts' matrices are [inputs, outputs], and each gate's column lies beside its up's.
  //   w13: [2 * experts, hidden, dim] and gate_up_proj: [experts, dim, 2 * hidden]; the biases lack `dim`.
  Storage storage(const std::string& name, const Json& /*config*/) const override {
    const auto transposed = [](const Tensor& x) { return x.mT(); };
    if (name.ends_with(".experts.down_proj")) return {transposed, transposed};
    if (name.find(".experts.gate_up_proj") == std::string::npos) return {};
    return {[](const Tensor& w) { return w.unflatten(0, {-1, 2}).transpose(1, -1).flatten(-2); },
            [](const Tensor& w) { return w.unflatten(-1, {-1, 2}).transpose(1, -1).flatten(0, 1); }};
  }
};

RHEA_REGISTER_HF_CONVERTER("gpt_oss", Converter);

}  // namespace
}  // namespace rhea::gpt_oss
