#include "rhea/models/llama/options.h"

#include "rhea/kernels/rms_norm/rms_norm.h"
#include "rhea/kernels/rope/rope.h"

namespace rhea::llama {

Schema::Choices<Options> flavors() {
  const RopeOptions llama_3_1{.scaling = {.factor = 8}};
  const RopeOptions llama_3_2{.scaling = {.factor = 32}};
  return {
      {"debugmodel", {.dim = 256, .n_layers = 6, .n_heads = 16, .vocab_size = 2048}},
      {"160m", {.dim = 768, .n_layers = 12, .n_heads = 12, .vocab_size = 50'304, .rope = {.theta = 10'000}}},
      {"1b",
       {.dim = 2048,
        .n_layers = 16,
        .n_heads = 32,
        .vocab_size = 128'256,
        .n_kv_heads = 8,
        .ffn_dim_multiplier = 1.5,
        .rope = llama_3_2}},
      {"8b",
       {.dim = 4096,
        .n_layers = 32,
        .n_heads = 32,
        .vocab_size = 128'256,
        .n_kv_heads = 8,
        .ffn_dim_multiplier = 1.3,
        .multiple_of = 1024,
        .rope = llama_3_1}},
      {"70b",
       {.dim = 8192,
        .n_layers = 80,
        .n_heads = 64,
        .vocab_size = 128'256,
        .n_kv_heads = 8,
        .ffn_dim_multiplier = 1.3,
        .multiple_of = 4096,
        .rope = llama_3_1}},
  };
}

void Options::describe_stream(Schema& s) {
  constexpr int kMostLayers = 4096;
  constexpr int kMostHeads = 4096;
  constexpr int kWidest = 1 << 24;
  s.field("dim", dim, "Width of the residual stream").between(1, kernels::kMaxNormWidth);
  s.field("n_layers", n_layers, "Transformer blocks").between(1, kMostLayers);
  s.field("n_heads", n_heads, "Query heads").between(1, kMostHeads);
  s.field("vocab_size", vocab_size, "Token ids").between(2, kWidest);
  s.field("ffn_dim", ffn_dim, "Hidden units of the MLP; null means 8/3 dim x ffn_dim_multiplier, rounded up")
      .between(1, kWidest);
  s.field("ffn_dim_multiplier", ffn_dim_multiplier, "See ffn_dim").above(0).at_most(256);
  s.field("multiple_of", multiple_of, "What a derived ffn_dim is rounded up to").between(1, kWidest);
  s.field("norm_eps", norm_eps, "Added to the mean square in every RMS norm").in_fp32().above(0);
  rope.describe(s);
  s.field("tie_embeddings", tie_embeddings, "Use the embedding as the head");
  s.choice("activation", activation,
           {{"silu", Nonlinearity::kSilu},
            {"gelu", Nonlinearity::kGelu},
            {"gelu_tanh", Nonlinearity::kGeluTanh},
            {"relu", Nonlinearity::kRelu},
            {"relu_squared", Nonlinearity::kReluSquared},
            {"clamped_silu", Nonlinearity::kClampedSilu}},
           "Of the MLPs' gates. Only `silu` is fused with their products.");
  s.field("logit_softcap", logit_softcap, "A logit z becomes this x tanh(z / this); null is off").in_fp32().above(0);
}

void Options::describe_heads(Schema& s) {
  s.field("sliding_window", sliding_window, "A token attends to this many, itself included; null means all before it")
      .between(1, INT32_MAX);
  describe_layers(s, "no sliding_window");
}

void Options::describe_layers(Schema& s, std::string_view full) {
  s.field("n_kv_heads", n_kv_heads, "Key/value heads; null means n_heads").at_least(1);
  s.field("head_dim", head_dim, "Size of a head, an even number; null means dim / n_heads")
      .between(2, kernels::kMaxHeadSize);
  s.field("full_attention_layers", full_attention_layers, str("The layers, counted from 0, that have ", full));
  s.field("full_attention_interval", full_attention_interval, "The same for the last of every this many layers")
      .at_least(1);
  for (const int64_t layer : full_attention_layers) {
    s.require(layer >= 0 && layer < n_layers, "full_attention_layers", "holds ", layer, ", but the layers are 0 to ",
              n_layers - 1);
  }

  const AttentionShape shape = attention();
  s.require(head_dim || dim % n_heads == 0, s.is_set("n_heads") ? "n_heads" : "dim", "does not fit: dim ", dim,
            " is not a multiple of n_heads ", n_heads, ". Change one of them, or set head_dim.");
  s.require(shape.head_size % 2 == 0 && shape.head_size <= kernels::kMaxHeadSize, "head_dim",
            "must be even and at most ", kernels::kMaxHeadSize, ", but is ", shape.head_size,
            head_dim ? "" : " (dim / n_heads)");
  s.require(n_heads % shape.kv_heads == 0, "n_kv_heads", "must divide n_heads ", n_heads, ", but is ", shape.kv_heads);
}

void Options::describe(Schema& s) {
  describe_stream(s);
  describe_heads(s);
  s.field("qkv_bias", qkv_bias, "Biases on the query, key and value projections, as in Qwen2");
  s.field("qk_norm", qk_norm, "An RMS norm on each query and key head, as in Qwen3");
  s.field("attention_output_bias", attention_output_bias, "A bias on attention's output projection");
  s.field("mlp_bias", mlp_bias, "Biases in the dense MLPs, whose SwiGLU is then not fused with the products");
}

AttentionShape Options::attention() const {
  return {dim,     n_heads,  n_kv_heads.value_or(n_heads), head_dim.value_or(dim / n_heads), qkv_bias,
          qk_norm, norm_eps, attention_output_bias};
}

bool Options::has_full_attention(int64_t layer) const {
  return (full_attention_interval && (layer + 1) % *full_attention_interval == 0) ||
         std::ranges::count(full_attention_layers, layer) > 0;
}

AttentionShape Options::attention(int64_t layer) const {
  AttentionShape shape = attention();
  if (!has_full_attention(layer)) shape.window = sliding_window;
  return shape;
}

int64_t Options::rotated_channels() const {
  return static_cast<int64_t>(static_cast<double>(attention().head_size) * partial_rotary_factor);
}

int64_t Options::hidden_dim() const {
  const int64_t base = 8 * dim / 3;
  const auto scaled = static_cast<int64_t>(ffn_dim_multiplier * static_cast<double>(base));
  return ffn_dim.value_or(round_up(std::max<int64_t>(scaled, 1), multiple_of));
}

}  // namespace rhea::llama
