#include "rhea/framework/torchtitan/flavors.h"

#include <algorithm>

namespace rhea::torchtitan {
namespace {

struct Row {
  std::string model;
  Strings names;  // Those after the first are the same, with attention that stays within documents.
  std::string keys;
  bool attends_within_documents = false;
};

std::vector<Row> all_flavors(int64_t seq_len) {
  const std::string qwen_debug = "dim: 256, n_layers: 8, n_heads: 16, n_kv_heads: 8, head_dim: 128, vocab_size: 2048";
  const std::string by_bias = "balance_loss_coeff: 0, load_balance_coeff: 1e-3";
  const std::string qwen_moe = "name: moe, flavor: 30b-a3b, " + by_bias;
  const std::string deepseek =
      str("norm_eps: 1e-5, n_mtp_layers: 0, ", by_bias, seq_len > 4096 ? "" : ", rope_scaling: {factor: 1}");
  const std::string deepseek_2 = deepseek + ", flavor: 16b, score_func: softmax, route_norm: false";
  return {
      {"llama3",
       {"debugmodel", "debugmodel_flex_attn", "debugmodel_varlen_attn"},
       "flavor: debugmodel, rope_scaling: {factor: 8}"},
      {"llama3", {"8b", "8b_flex", "8b_varlen"}, "flavor: 8b"},
      {"llama3", {"70b"}, "flavor: 70b"},
      {"llama3", {"405b"}, "flavor: 70b, dim: 16384, n_layers: 126, n_heads: 128, ffn_dim_multiplier: 1.2"},
      {"qwen3", {"debugmodel"}, "flavor: 0.6b, " + qwen_debug},
      {"qwen3", {"debugmodel_moe"}, str(qwen_moe, ", ", qwen_debug, ", ffn_dim: 3072, num_experts: 64")},
      {"qwen3", {"30b-a3b"}, qwen_moe},
      {"qwen3",
       {"235b-a22b"},
       qwen_moe + ", dim: 4096, n_layers: 94, n_heads: 64, ffn_dim: 12288, moe_inter_dim: 1536, rope_theta: 5e6"},
      {"deepseek_v3",
       {"debugmodel", "debugmodel_flex_attn"},
       deepseek_2 + ", route_scale: 1, mscale_all_dim: 0.7, dim: 256, n_layers: 6, vocab_size: 2048, ffn_dim: 1024, "
                    "moe_inter_dim: 256, num_experts: 8, top_k: 3"},
      {"deepseek_v3", {"16b"}, deepseek_2 + ", route_scale: 1, mscale_all_dim: 0.7", true},
      {"deepseek_v3",
       {"236b"},
       deepseek_2 + ", route_scale: 16, dim: 5120, n_layers: 60, n_heads: 128, ffn_dim: 12288, moe_inter_dim: 1536, "
                    "num_experts: 160, num_expert_groups: 8, num_limited_groups: 3, q_lora_rank: 1536",
       true},
      {"deepseek_v3", {"671b"}, deepseek + ", flavor: 671b", true},
      {"gpt_oss", {"debugmodel"}, by_bias + ", flavor: 20b, dim: 256, n_layers: 4, num_experts: 8"},
      {"gpt_oss", {"20b"}, by_bias + ", flavor: 20b"},
      {"gpt_oss", {"120b"}, by_bias + ", flavor: 120b"}};
}

}  // namespace

std::optional<Flavor> find_flavor(const std::string& model, const std::string& flavor, int64_t seq_len) {
  const std::string name = lowercase(flavor);
  for (const Row& row : all_flavors(seq_len)) {
    if (row.model != lowercase(model) || std::ranges::count(row.names, name) == 0) continue;
    const Value keys = parse_yaml("{" + row.keys + "}", "torchtitan's flavor " + flavor);
    const bool is_rheas = name == "debugmodel" || (keys.find("name") == nullptr && keys.at("flavor").text == name);
    return Flavor{keys, row.attends_within_documents || name != row.names[0], is_rheas};
  }
  return std::nullopt;
}

}  // namespace rhea::torchtitan
