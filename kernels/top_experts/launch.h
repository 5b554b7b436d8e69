#pragma once

#include "rhea/kernels/common/types.h"
#include "rhea/kernels/top_experts/rule.h"

namespace rhea::kernels {

struct TopExpertsArgs {
  static constexpr int kMostExperts = 4096;
  static constexpr int kMostChoices = 32;  ///< A lane holds each choice, and each group.

  ChoiceRule rule;
  int64_t tokens;
  int experts;
  float* scores;
  int64_t* ids;

  const float *logits, *bias;  ///< These and `weights` are for the forward pass.
  float* weights;

  const float *grad_weights, *grad_scores;  ///< The last may be null.
  float* grad_logits;
  double* load;
};

void launch_top_experts(const TopExpertsArgs& args, Stream stream);
void launch_top_experts_backward(const TopExpertsArgs& args, Stream stream);

}  // namespace rhea::kernels
