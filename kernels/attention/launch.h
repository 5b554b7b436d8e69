#pragma once

#include "rhea/kernels/common/heads.h"
#include "rhea/kernels/float8/launch.h"

namespace rhea::kernels {

/// Query i stands at position first_query + i among the keys. It sees the keys of its document that are less than
/// `window` away, and with `causal` none after it.
struct Visibility {
  const int32_t *starts, *ends;  ///< [batch, keys or more]: the bounds of each token's document. Null for none.
  int64_t row_stride;            ///< Of both.
  int queries, keys, first_query, window;
  bool causal;
};

struct AttentionArgs {
  HeadsView q, k, v, out;
  Visibility visibility;
  float scale, softcap;  ///< A softcap of 0 is none.
  float* log_sum_exp;    ///< [batch, heads, queries].
  Dtype dtype;
};

constexpr int kAttentionTile = 128;  // Queries in a tile of the forward pass, and keys in a tile of either pass.

constexpr int kLargestAttentionHead = 256;

/// The kernels pad queries and keys to 64, 128, 192 or 256 channels. Values get as many, but 128 beside 192.
RHEA_HOST_DEVICE constexpr int padded_head_size(const AttentionArgs& a) {
  if (a.q.size > 192 || a.v.size > 128) return 256;
  return a.q.size > 128 ? 192 : a.q.size > 64 || a.v.size > 64 ? 128 : 64;
}

/// Wide heads' gradients do not all fit into a block's registers, so their backward pass is another kernel.
constexpr bool has_wide_heads(const AttentionArgs& a) { return padded_head_size(a) > 128; }

/// What the forward pass may also write. Null leaves it out.
struct AttentionExtras {
  float* max_score;  ///< Like log_sum_exp.
  uint8_t* codes;    ///< A contiguous `out` of bf16 once more, in E4M3 of this range.
  Float8Range* range;
};

/// next_tile: a counter that is 0.
void launch_attention(const AttentionArgs& args, const AttentionExtras& extras, int* next_tile, Stream stream);

struct AttentionBackwardArgs {
  AttentionArgs forward;
  HeadsView grad_out, grad_q;
  HeadsView grad_k,
      grad_v;  ///< With a multiple of k's heads: each query group is split, and the caller adds the parts.
  const float* grad_log_sum_exp;  ///< May be null.

  // Scratch. `padded` is the number of queries, rounded up to kAttentionTile.
  float* grad_q_sums;  ///< [batch, heads, padded, padded_head_size]. Wide heads need none.
  float* row_terms;    ///< [batch, heads, 2 * padded].
  int* order;          ///< [batch, key tiles].
};

void launch_attention_backward(const AttentionBackwardArgs& args, Stream stream);

}  // namespace rhea::kernels
