// Qwen3 (Yang et al. 2025, arXiv:2505.09388): a Llama with an RMS norm on each query and key head.
#include "rhea/models/llama/model.h"

#include "rhea/models/llama/hugging_face.h"

namespace rhea::qwen3 {
namespace {

struct Qwen3 final : llama::DenseTransformer {
  using DenseTransformer::DenseTransformer;

  static Options sized(int64_t dim, int64_t layers, int64_t heads, int64_t ffn_dim, bool tied) {
    return {.dim = dim,
            .n_layers = layers,
            .n_heads = heads,
            .vocab_size = 151'936,
            .n_kv_heads = 8,
            .head_dim = 128,
            .ffn_dim = ffn_dim,
            .norm_eps = 1e-6,
            .rope = {.theta = 1e6},
            .tie_embeddings = tied,
            .qk_norm = true};
  }

  static Schema::Choices<Options> flavors() {
    return {{"debugmodel",
             {.dim = 256,
              .n_layers = 4,
              .n_heads = 4,
              .vocab_size = 2048,
              .n_kv_heads = 2,
              .norm_eps = 1e-6,
              .rope = {.theta = 1e6},
              .tie_embeddings = true,
              .qk_norm = true}},
            {"0.6b", sized(1024, 28, 16, 3072, true)},
            {"1.7b", sized(2048, 28, 16, 6144, true)},
            {"4b", sized(2560, 36, 32, 9728, true)},
            {"8b", sized(4096, 36, 32, 12'288, false)},
            {"14b", sized(5120, 40, 40, 17'408, false)},
            {"32b", sized(5120, 64, 64, 25'600, false)}};
  }
};

/// A Qwen3 folder is imported as a `llama3` with these options, so this one only exports.
struct Converter final : llama::Converter {
  Strings model_types() const override { return {}; }
};

RHEA_REGISTER_MODEL("qwen3", Qwen3);
RHEA_REGISTER_HF_CONVERTER("qwen3", Converter);

}  // namespace
}  // namespace rhea::qwen3
