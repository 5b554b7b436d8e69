#pragma once

#include <algorithm>

#include "rhea/framework/nn/mixture_of_experts.h"
#include "rhea/models/llama/options.h"

namespace rhea::moe {

struct Options {
  llama::Options transformer;
  MixtureOptions mixture;
  Shape dense_layers;

  void describe(Schema& s) {
    transformer.describe(s);
    mixture.describe(s);
    mixture.activation = transformer.activation;
    s.field("dense_layers", dense_layers, "Layers, counted from 0, that have an MLP of ffn_dim in place of experts")
        .in_half_open(0, static_cast<double>(transformer.n_layers));
  }

  bool is_dense(int64_t layer) const { return std::ranges::count(dense_layers, layer) > 0; }
};

}  // namespace rhea::moe
