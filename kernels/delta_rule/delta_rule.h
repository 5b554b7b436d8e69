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

/// o, shaped like v.
Tensor gated_delta_rule(const DeltaRuleInputs& x, const DeltaRuleForm& form);

/// The gradients of the inputs, from that of o. It works the states out again, so the forward pass keeps nothing.
DeltaRuleInputs gated_delta_rule_backward(const DeltaRuleInputs& x, const DeltaRuleForm& form, const Tensor& grad);

}  // namespace rhea::kernels
