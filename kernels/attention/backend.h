// The kernels that can run an AttentionProblem. All agree on the layouts, so each pass chooses on its own.
#pragma once

#include <string_view>

#include "rhea/kernels/attention/attention.h"

namespace rhea::kernels {

/// Each function returns nothing if it cannot take the problem. On a GPU, 16-bit heads arrive aligned to 16 bytes, and
/// their sizes are multiples of 8. A window is shorter than the keys. A back end may leave out the codes.
struct AttentionBackend {
  using Forward = std::optional<AttentionOutputs>;
  using Backward = std::optional<AttentionGradients>;

  std::string_view name;
  Forward (*forward)(const AttentionProblem&);
  Backward (*backward)(const AttentionProblem&, const AttentionUpstream&);
  bool takes_grad_log_sum_exp = false;  ///< Otherwise that gradient costs a second backward pass.
};

extern const AttentionBackend kHopperAttention, kCudnnAttention, kFlashAttention, kPackedAttention, kEfficientAttention,
    kCpuAttention, kFormulaAttention;

/// While it lives, this thread's attention tries `backend` before any other. For tests and benchmarks.
class PreferredAttention {
 public:
  explicit PreferredAttention(const AttentionBackend& backend);
  ~PreferredAttention();
  PreferredAttention(const PreferredAttention&) = delete;
  PreferredAttention& operator=(const PreferredAttention&) = delete;

  const AttentionBackend& backend;
  int passes = 0;  ///< How many it has taken.

 private:
  PreferredAttention* outer_;
};

inline bool is_16_bit_on_gpu(const AttentionProblem& p) { return p.q.is_cuda() && p.q.element_size() == 2; }

/// Libraries put the last query at the last key. That matters unless every query sees every key.
inline bool ends_together(const AttentionProblem& p) {
  return p.first_query + p.queries() == p.keys() || (!p.causal && !p.window);
}

/// Uninitialised results.
AttentionOutputs blank_outputs(const AttentionProblem& p);
AttentionGradients blank_gradients(const AttentionProblem& p);

/// Appends channels of zeros, which change no result.
Tensor with_channels(const Tensor& x, int64_t channels);
AttentionProblem with_channels(AttentionProblem p, int64_t key_size, int64_t value_size);
AttentionUpstream with_channels(AttentionUpstream u, int64_t value_size);

/// Cuts results back to the sizes of `p`.
AttentionOutputs cut_to(const AttentionProblem& p, AttentionOutputs outputs);
AttentionGradients cut_to(const AttentionProblem& p, const AttentionGradients& grads);

/// Which keys in [first_key, end_key) the queries in [first, end) do not see: bool [batch or 1, queries, keys].
Tensor hidden_keys(const AttentionProblem& p, int64_t first, int64_t end, int64_t first_key, int64_t end_key);

/// Flash attention on runs of tokens: int32 offsets of their queries and their keys, counted through the whole batch.
struct Segments {
  Tensor queries, keys;
};

bool flash_fits(const AttentionProblem& p);
AttentionOutputs flash_forward(const AttentionProblem& p, const Segments& segments);
AttentionGradients flash_backward(const AttentionProblem& p, const AttentionUpstream& u, const Segments& segments);

}  // namespace rhea::kernels
