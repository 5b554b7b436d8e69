// Attention without autograd. Models call rhea::attention(), which is built on it.
#pragma once

#include "rhea/kernels/attention/documents.h"

namespace rhea::kernels {

/// out = softmax(scores) v, with scores = cap(scale * q k^T) + mask over the keys that a query sees.
///   q: [batch, queries, heads, size]   k: [batch, keys, kv_heads, size]   v: [batch, keys, kv_heads, value size]
struct AttentionProblem {
  Tensor q, k, v;
  double scale = 1;
  bool causal = true;
  int64_t first_query = 0;        ///< The position of query 0 among the keys.
  std::optional<int64_t> window;  ///< A query sees the keys that are less than this far from it.
  std::optional<double> softcap;  ///< cap(s) = softcap * tanh(s / softcap).
  OptionalTensor starts, ends;    ///< Of DocumentBounds, for at least as many tokens as there are keys.
  OptionalTensor mask;            ///< [batch, 1, queries, keys], for as many queries as keys.
  bool wants_max_score = false;
  OptionalTensor out_range;  ///< If set, the Hopper kernel also quantizes `out` in this range. See float8.h.

  int64_t queries() const { return q.size(1); }
  int64_t keys() const { return k.size(1); }
};

struct AttentionOutputs {
  Tensor out;          ///< Contiguous [batch, queries, heads, value size].
  Tensor log_sum_exp;  ///< fp32 [batch, heads, queries].
  Tensor max_score;    ///< Likewise, if wanted.
  Tensor codes;        ///< `out` in E4M3, if the back end has quantized it.
};

AttentionOutputs attention_forward(const AttentionProblem& problem);

/// What the backward pass gets. It may have more terms in log_sum_exp than the problem has keys, as with sinks.
struct AttentionUpstream {
  Tensor out, log_sum_exp;
  Tensor grad_out;
  OptionalTensor grad_log_sum_exp;
};

struct AttentionGradients {
  Tensor q, k, v;  ///< Contiguous.
};

AttentionGradients attention_backward(const AttentionProblem& problem, const AttentionUpstream& upstream);

}  // namespace rhea::kernels
