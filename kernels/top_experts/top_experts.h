// A router's choice of experts, and its derivative. All values are fp32, and all tensors are contiguous.
#pragma once

#include "rhea/kernels/common/tensor.h"
#include "rhea/kernels/top_experts/rule.h"

namespace rhea::kernels {

struct TopExperts {
  Tensor scores;   ///< [tokens, experts].
  Tensor ids;      ///< int64 [tokens, top_k], in no particular order. They are distinct even if scores are NaN.
  Tensor weights;  ///< [tokens, top_k].
};

/// logits: [tokens, experts]. `bias` ([experts]) is added to the scores for the choice, and not for the weights.
TopExperts top_experts(const Tensor& logits, const Tensor& bias, const ChoiceRule& rule);

/// Returns the logits' gradient, and adds to `load` (fp64 [experts]) how many tokens chose each expert.
Tensor top_experts_backward(const Tensor& grad_weights, const OptionalTensor& grad_scores, const Tensor& scores,
                            const Tensor& ids, const ChoiceRule& rule, const Tensor& load);

}  // namespace rhea::kernels
