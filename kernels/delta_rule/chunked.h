// The rule of delta_rule.h in ATen's ops, a chunk of tokens at a time. It works in fp64: where keys repeat, the terms
// of g's gradient nearly cancel, and fp32 would lose two digits.
#pragma once

#include "rhea/kernels/delta_rule/delta_rule.h"

namespace rhea::kernels {

Tensor delta_rule_in_chunks(const DeltaRuleInputs& x, const DeltaRuleForm& form, const OptionalTensor& state);
DeltaRuleInputs delta_rule_backward_in_chunks(const DeltaRuleInputs& x, const DeltaRuleForm& form, const Tensor& grad);

}  // namespace rhea::kernels
