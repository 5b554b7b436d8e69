#pragma once

#include <cstdint>

namespace rhea::kernels {

/// How a router turns a token's logits into experts and weights.
struct ChoiceRule {
  static constexpr float kTiny = 1e-20F;  ///< Added to the sum that normalises.

  int64_t top_k;
  bool sigmoid;     ///< Otherwise the scores are the softmax.
  bool normalises;  ///< Whether the chosen scores are scaled to a sum of 1.
  double scale;     ///< Multiplies the weights.

  /// DeepSeek-V3's limit: the choice is within the best of so many groups, each scored by the sum of its best two.
  int64_t groups = 1, best_groups = 1;
};

}  // namespace rhea::kernels
