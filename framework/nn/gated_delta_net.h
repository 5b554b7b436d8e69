// Gated DeltaNet (Yang et al. 2024, arXiv:2412.06464), a recurrent layer whose cost for a token does not grow with the
// length of its document. For x of [tokens, dim]:
//
//   q, k, v = silu(short_conv(x Wq^T, x Wk^T, x Wv^T))      beta = max_beta * sigmoid(x Wb^T)
//   g = -exp(A_log) * softplus(x Wa^T + dt_bias)            o = gated_delta_rule(q, k, v, g, beta)
//   y = (rms_norm(o) * silu(x Wz^T)) Wo^T, with the norm over each head
#pragma once

#include "rhea/framework/config/schema.h"
#include "rhea/framework/nn/token_mixer.h"

namespace rhea {

struct DeltaNetShape {
  int64_t key_heads = 16, value_heads = 16;  ///< Consecutive value heads share a key head.
  int64_t key_size = 128, value_size = 128, taps = 4;
  double max_beta = 1;     ///< With 2, a token can flip the sign of a part of the state.
  double norm_eps = 1e-6;  ///< The model's to set; it has no key here.

  void describe(Schema& s);
};

/// TP ranks share the key heads. Context-parallel ranks trade their tokens for whole sequences of some of those heads.
/// Sampling keeps each head's state, and the convolution's last few inputs.
class GatedDeltaNet : public TokenMixer {
 public:
  GatedDeltaNet(const Scope& scope, int64_t dim, const DeltaNetShape& shape, Init input_init, Init output_init);

  double flops_per_token(int64_t length) const override;

 private:
  class Recurrence;

  Abilities abilities() const override {
    return {.follows_documents = true, .shares_sequences = true, .keeps_state = true};
  }
  Tensor mix(const Activation& x, const Batch& batch) override;

  /// g and then beta, for this TP rank's heads: fp32 [batch, local length, 2 * value heads].
  Tensor gates(const Activation& x, const Batch& batch);

  DeltaNetShape shape_;
  Linear &input_, &gates_, &output_;
  Weight &taps_, &decay_, &norm_;
};

}  // namespace rhea
