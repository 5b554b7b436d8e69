// The fused kernels of the gated delta rule take 64 tokens at a time, as chunked.cpp explains. They are three:
//
//   solve.cuh      For all chunks at once, whatever does not depend on the state. The result is a DeltaChunk.
//   scan.cuh       Carries the state from chunk to chunk, or its gradient backwards.
//   gradients.cuh  For all chunks at once, the gradients of q, k, g and beta.
#pragma once

#include <algorithm>

#include "rhea/kernels/common/heads.h"

namespace rhea::kernels {

constexpr int kDeltaChunk = 64;  // Tokens.
constexpr int kDeltaKeys = 128;  // Channels of q and k. Fewer are padded with zeros.
constexpr int kDeltaSlice = 64;  // Channels of v. A state's columns do not mix, so each slice has a scan of its own.
constexpr int kDeltaKeySlices = kDeltaKeys / kDeltaSlice;

/// Numbers for each token of a chunk. The kernels multiply q and k as they came, and apply their norms afterwards.
struct DeltaRows {
  float log_decay[kDeltaChunk];  ///< G: the running sum of g, to base 2. So a = 2^G, and D[i, j] = 2^(G_i - G_j).
  float q_factor[kDeltaChunk];   ///< 1 / (|q| sqrt(key size)).
  float k_factor[kDeltaChunk];   ///< 1 / |k|.
  float beta[kDeltaChunk];
  float q_read[kDeltaChunk];   ///< a * q_factor, with which q reads the chunk's first state.
  float k_read[kDeltaChunk];   ///< a * k_factor.
  float k_write[kDeltaChunk];  ///< e * k_factor, with which k writes into its last.
};

/// Matrices are bf16, in the order of a Tile.
struct DeltaChunk {
  uint16_t scores[kDeltaChunk * kDeltaChunk];    ///< P = Q K^T * D.
  uint16_t solution[kDeltaChunk * kDeltaChunk];  ///< T = (I + A)^-1 diag(beta), so U = T R.
  DeltaRows rows;
};

/// The transpose of a slice of a state.
struct DeltaState {
  uint16_t values[kDeltaSlice * kDeltaKeys];
};

/// Too few scans would leave most of the GPU idle, so each is then cut into segments of this many chunks. That takes a
/// second pass, which pays from three segments on. Only the shape decides, so a plan needs no GPU.
inline int64_t delta_segment_chunks(int64_t scans, int64_t chunks) {
  constexpr int64_t kMultiprocessors = 132, kMostSegments = 32, kFewestChunks = 4;
  const int64_t segments = std::min({kMultiprocessors / scans, kMostSegments, chunks / kFewestChunks});
  return segments < 3 ? chunks : ceil_div(chunks, segments);
}

/// All heads are bf16 and aligned to 16 bytes. Everything else is contiguous.
struct DeltaRuleArgs {
  HeadsView q, k, v, out;
  const float *g, *beta;
  const int32_t* starts;  ///< May be null.
  float scale;
  bool normalizes;
  int chunks, slices, segments, segment_chunks;
  DeltaChunk* solved;     ///< [batch, chunks, value heads].
  DeltaState* summaries;  ///< [batch, segments - 1, value heads, slices + kDeltaKeySlices].

  /// fp32 [batch, value heads, key size, value size], or null.
  const float* first_state;
  float* last_state;
};

struct DeltaRuleBackwardArgs {
  DeltaRuleArgs forward;  ///< With `solved` and `summaries` as the forward pass left them. `out` is scratch for U.
  HeadsView grad_out, grad_q, grad_k, grad_v;
  float *grad_g, *grad_beta;

  // Scratch.
  DeltaState *states, *grad_states;  ///< [batch, chunks, value heads, slices]: each chunk's S and dS'.
  DeltaState* grad_summaries;        ///< Like `summaries`.
};

void launch_delta_rule(const DeltaRuleArgs& args, Stream stream);
void launch_delta_rule_backward(const DeltaRuleBackwardArgs& args, Stream stream);
void launch_delta_rule_on_hopper(const DeltaRuleArgs& args, Stream stream);
void launch_delta_rule_backward_on_hopper(const DeltaRuleBackwardArgs& args, Stream stream);

}  // namespace rhea::kernels
