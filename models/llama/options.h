#pragma once

#include "rhea/framework/nn/attention.h"
#include "rhea/framework/nn/mlp.h"
#include "rhea/framework/nn/rope.h"

namespace rhea::llama {

struct Options {
  int64_t dim = 0, n_layers = 0, n_heads = 0, vocab_size = 0;
  std::optional<int64_t> n_kv_heads, head_dim, ffn_dim;
  double ffn_dim_multiplier = 1;
  int64_t multiple_of = 256;
  double norm_eps = 1e-5;
  RopeOptions rope;
  bool tie_embeddings = false, qkv_bias = false, qk_norm = false, attention_output_bias = false, mlp_bias = false;
  std::optional<int64_t> sliding_window;
  std::vector<int64_t> full_attention_layers;
  std::optional<int64_t> full_attention_interval;
  std::optional<double> logit_softcap;
  Nonlinearity activation = Nonlinearity::kSilu;
  double partial_rotary_factor = 1;  ///< Only the hybrid families have a key for it.

  /// Other families take the first part or the first two, and leave out Llama's flags.
  void describe_stream(Schema& s);
  void describe_heads(Schema& s);
  void describe(Schema& s);

  /// describe_heads() without the window. `full` says what the layers that it lists have.
  void describe_layers(Schema& s, std::string_view full);
  bool has_full_attention(int64_t layer) const;

  AttentionShape attention() const;
  AttentionShape attention(int64_t layer) const;  ///< With that layer's window.
  int64_t rotated_channels() const;
  int64_t hidden_dim() const;
  GatedMlp::Form mlp() const { return {hidden_dim(), mlp_bias, activation}; }
};

Schema::Choices<Options> flavors();

}  // namespace rhea::llama
