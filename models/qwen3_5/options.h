#pragma once

#include "rhea/framework/nn/mixture_of_experts.h"
#include "rhea/models/common/hybrid.h"

namespace rhea::qwen3_5 {

struct Options {
  hybrid::Options transformer;
  bool use_experts = false;
  MixtureOptions mixture{.router = {.balance_loss_coeff = 1e-3, .load_balance_coeff = 0}, .gated_shared_dim = 256};
  Shape dense_layers;

  void describe(Schema& s) {
    constexpr int kWidest = 1 << 20;
    transformer.describe(s);
    s.field("use_experts", use_experts, "Whether experts take the place of the MLPs");
    mixture.router.describe(s);
    mixture.activation = transformer.activation;
    s.field("moe_inter_dim", mixture.moe_inter_dim, "Hidden units of one expert").between(1, kWidest);
    s.field("shared_expert_dim", mixture.gated_shared_dim, "Those of the gated expert that every token takes")
        .between(1, kWidest);
    s.field("dense_layers", dense_layers, "Layers, counted from 0, that keep their MLP")
        .in_half_open(0, static_cast<double>(transformer.n_layers));
    for (const char* key : {"num_experts", "top_k", "moe_inter_dim", "shared_expert_dim", "dense_layers"})
      s.require(use_experts || !s.is_set(key) || s.is_set("use_experts"), key,
                "does nothing without use_experts: true");
  }

  bool has_experts(int64_t layer) const { return use_experts && std::ranges::count(dense_layers, layer) == 0; }
};

}  // namespace rhea::qwen3_5
