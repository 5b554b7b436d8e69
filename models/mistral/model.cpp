// Mistral (Jiang et al. 2023, arXiv:2310.06825) is a Llama that may have a window. Mixtral (Jiang et al. 2024,
// arXiv:2401.04088) has a mixture of experts, each of ffn_dim hidden units, in place of every MLP.
#include "rhea/models/llama/model.h"

#include "rhea/models/mistral/options.h"

namespace rhea::mistral {
namespace {

Options sized(int64_t dim, int64_t layers, int64_t heads, int64_t ffn_dim, int64_t vocab_size, double theta,
              std::optional<int64_t> window = {}) {
  return {{.dim = dim,
           .n_layers = layers,
           .n_heads = heads,
           .vocab_size = vocab_size,
           .n_kv_heads = 8,
           .head_dim = 128,
           .ffn_dim = ffn_dim,
           .rope = {.theta = theta},
           .sliding_window = window}};
}

Options debug_sizes(std::optional<int64_t> window) {
  return {{.dim = 256,
           .n_layers = 4,
           .n_heads = 4,
           .vocab_size = 2048,
           .n_kv_heads = 2,
           .ffn_dim = 512,
           .rope = {.theta = 1e6},
           .sliding_window = window}};
}

struct Mistral final : llama::DenseTransformer {
  using Options = mistral::Options;
  using DenseTransformer::DenseTransformer;

  static Schema::Choices<Options> flavors() {
    return {{"debugmodel", debug_sizes(64)},
            {"7b-v0.1", sized(4096, 32, 32, 14'336, 32'000, 1e4, 4096)},
            {"7b", sized(4096, 32, 32, 14'336, 32'768, 1e6)},
            {"nemo-12b", sized(5120, 40, 32, 14'336, 131'072, 1e6)},
            {"small-24b", sized(5120, 40, 32, 32'768, 131'072, 1e8)}};
  }
};

struct Mixtral final : llama::Transformer {
  using Options = MixtralOptions;

  static Schema::Choices<Options> flavors() {
    const RouterOptions router{.num_experts = 8, .top_k = 2, .balance_loss_coeff = 1e-3, .load_balance_coeff = 0};
    return {{"debugmodel", {debug_sizes({}), router}},
            {"8x7b", {sized(4096, 32, 32, 14'336, 32'000, 1e6), router}},
            {"8x22b", {sized(6144, 56, 48, 16'384, 32'000, 1e6), router}}};
  }

  Mixtral(const Scope& scope, const Options& o) : Transformer(scope, o.transformer) {
    for (int64_t layer = 0; layer < o.transformer.n_layers; ++layer) append_block<MixtureOfExperts>("moe", o.mixture());
  }
};

RHEA_REGISTER_MODEL("mistral", Mistral);
RHEA_REGISTER_MODEL("mixtral", Mixtral);

}  // namespace
}  // namespace rhea::mistral
