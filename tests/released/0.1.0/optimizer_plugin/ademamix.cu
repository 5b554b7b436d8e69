// An elementwise rule: AdEMAMix (Pagliardini et al. 2024, arXiv:2409.03137), which adds a slow mean to Adam's.
#include <cmath>

#include "rhea/framework/optim/rule.h"

namespace {

struct AdEMAMix {
  static constexpr rhea::StepOptions kDefaults{.lr = 8e-4, .weight_decay = 0.1};
  float beta1 = 0.9F, beta2 = 0.999F, beta3 = 0.9999F, alpha = 5, eps = 1e-8F;
  float fast_correction = 1, square_correction = 1;

  void describe(rhea::Schema& s) {
    s.field("beta1", beta1, "Share of the fast mean kept each step").in_half_open(0, 1);
    s.field("beta2", beta2, "Share of the mean square kept each step").in_half_open(0, 1);
    s.field("beta3", beta3, "Share of the slow mean kept each step").in_half_open(0, 1);
    s.field("alpha", alpha, "Weight of the slow mean").at_least(0);
    s.field("eps", eps, "Added to the denominator").above(0);
  }

  /// Kept for each weight, starting at zero.
  struct State {
    float fast, slow, square;
  };

  /// Runs before each tensor's weights. Steps count from 1.
  RHEA_HOST_DEVICE void begin(int step) {
    fast_correction = 1 / (1 - powf(beta1, static_cast<float>(step)));
    square_correction = 1 / (1 - powf(beta2, static_cast<float>(step)));
  }

  /// rhea applies the learning rate and the weight decay.
  RHEA_HOST_DEVICE float direction(float grad, State& s) const {
    s.fast = beta1 * s.fast + (1 - beta1) * grad;
    s.slow = beta3 * s.slow + (1 - beta3) * grad;
    s.square = beta2 * s.square + (1 - beta2) * grad * grad;
    return (s.fast * fast_correction + alpha * s.slow) / (sqrtf(s.square * square_correction) + eps);
  }
};

RHEA_REGISTER_ELEMENTWISE_OPTIMIZER("ademamix", AdEMAMix);

}  // namespace
