#pragma once

#include "rhea/framework/nn/context.h"
#include "rhea/kernels/attention/documents.h"

namespace rhea {

/// Which keys a query sees, and how their scores are formed.
struct AttentionSpec {
  /// Causal attention within the batch's documents, over the ranks that share its sequences. A model starts from this.
  static AttentionSpec of(const Batch& batch);

  bool causal = true;
  std::optional<DocumentBounds> documents;  ///< Of the whole sequences.
  std::optional<int64_t> window;            ///< A query sees the keys that are less than this far away; 1 is its own.
  std::optional<double> scale;              ///< Multiplies q . k; by default 1 / sqrt(size).
  std::optional<double> softcap;            ///< A scaled score s becomes softcap * tanh(s / softcap).
  OptionalTensor sinks;                     ///< [heads]: one more score in each softmax, for a value of 0.
  OptionalTensor mask;                      ///< [batch, 1, length, length], added to the scores. Slow, and constant.
  bool wants_max_score = false;
  Mesh cp;                         ///< With more than one rank, q, k, v and the results are those of own_tokens().
  SamplingCache* cache = nullptr;  ///< With one, they are those of the new tokens.
  OptionalTensor out_range;        ///< For a matmul that follows: see Matmul::input_from().
};

struct Attended {
  Tensor out;          ///< [batch, length, heads, value size].
  Tensor log_sum_exp;  ///< fp32 [batch, heads, length], of the scores and the sink.
  Tensor max_score;    ///< If wanted: fp32 [heads], over the batch's sequences. It has no gradient.
  Tensor codes;        ///< With an out_range: `out` quantized, without a gradient.
};

/// softmax(scores) v, differentiable in q, k, v and the sinks. Consecutive query heads share a key/value head.
///   q: [batch, length, heads, size]   k: [batch, length, kv_heads, size]   v: [batch, length, kv_heads, value size]
Attended attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionSpec& spec);

}  // namespace rhea
