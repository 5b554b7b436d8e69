// What the head does with one chunk of logits.
#pragma once

#include "rhea/framework/nn/loss/logit_chunk.h"
#include "rhea/kernels/cross_entropy/logit_cap.h"

namespace rhea {

struct HeadObjective {
  TokenLoss function;  ///< Empty for the fused cross-entropy.
  LogitCap cap;
  double z_loss = 0;
  OptionalTensor grad_scale;

  /// This rank's part of each token's loss, and with a z-loss of its squared log-sum-exp. Both are fp32 [tokens].
  struct Losses {
    Tensor main, z;
  };

  /// `raw.logits` are as the head's product leaves them: in the compute dtype, and not yet capped. With a grad_scale,
  /// their gradient replaces them.
  Losses take(const LogitChunk& raw) const;
};

}  // namespace rhea
