// The gated delta rule (Yang et al. 2024, arXiv:2412.06464). Each head has a state S of [key size, value size], which
// is zero at the start of each document. For each token:
//
//   S <- exp(g) S      S <- S + beta k (v - S^T k)^T      o = S^T q / sqrt(key size)
#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

struct DeltaRuleInputs {
  Tensor q, k;     ///< [batch, length, key heads, key size]. Consecutive value heads share a key head.
  Tensor v;        ///< [batch, length, value heads, value size], in the same dtype.
  Tensor g, beta;  ///< fp32 [batch, length, value heads]. g is the logarithm of the decay, and so at most 0.
};

struct DeltaRuleForm {
  OptionalTensor starts;  ///< See DocumentBounds. Without it, each row is one document.
  bool normalizes;        ///< Whether q and k are first divided by sqrt(their sum of squares + 1e-6).
};

/// On a GPU, 16-bit heads with keys of up to this size take fused kernels, whose matmuls are in bf16.
constexpr int64_t kLargestFusedKeys = 128;

struct DeltaRuleOutputs {
  Tensor out;   ///< o, shaped like v.
  Tensor kept;  ///< For the backward pass: about 280 bytes for each token and value head, and none of the states.
};

/// For sampling, `state` is fp32 [batch, value heads, key size, value size]. The rule starts from it, and leaves its
/// last state there. That does not go with documents.
DeltaRuleOutputs gated_delta_rule(const DeltaRuleInputs& x, const DeltaRuleForm& form,
                                  const OptionalTensor& state = {});

struct DeltaRuleGradients {
  Tensor qkv;  ///< [batch, length, channels]: all heads of q, then those of k, then those of v.
  Tensor g, beta;
};

DeltaRuleGradients gated_delta_rule_backward(const DeltaRuleInputs& x, const DeltaRuleForm& form, const Tensor& kept,
                                             const Tensor& grad);

/// Views of q, k and v in a tensor that is laid out like DeltaRuleGradients::qkv.
Tensors split_qkv(const Tensor& qkv, int64_t key_heads, int64_t key_size, int64_t value_size);

/// While it lives, this thread's calls take the kernels for any GPU, also on Hopper. For tests and benchmarks.
class WithoutHopperDeltaRule {
 public:
  WithoutHopperDeltaRule();
  ~WithoutHopperDeltaRule();
  WithoutHopperDeltaRule(const WithoutHopperDeltaRule&) = delete;
  WithoutHopperDeltaRule& operator=(const WithoutHopperDeltaRule&) = delete;
};

}  // namespace rhea::kernels
