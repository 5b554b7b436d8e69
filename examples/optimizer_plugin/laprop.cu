// An elementwise rule: LaProp (Liu et al. 2020, arXiv:2002.04839), which normalises a gradient before it averages it.
#include <cmath>

#include "rhea/framework/optim/rule.h"

namespace {

struct LaProp {
  static constexpr rhea::StepOptions kDefaults{.lr = 8e-4, .weight_decay = 0.1};
  float beta1 = 0.9F, beta2 = 0.999F, eps = 1e-8F;
  float mean_correction = 1, square_correction = 1;

  void describe(rhea::Schema& s) {
    s.field("beta1", beta1, "Share of the mean normalised gradient kept each step").in_half_open(0, 1);
    s.field("beta2", beta2, "Share of the mean square kept each step").in_half_open(0, 1);
    s.field("eps", eps, "Added to the denominator").above(0);
  }

  /// Kept for each weight, starting at zero.
  struct State {
    float mean, square;
  };

  /// Runs before each tensor's weights. Steps count from 1.
  RHEA_HOST_DEVICE void begin(int step) {
    mean_correction = 1 / (1 - powf(beta1, static_cast<float>(step)));
    square_correction = 1 / (1 - powf(beta2, static_cast<float>(step)));
  }

  /// rhea applies the learning rate and the weight decay.
  RHEA_HOST_DEVICE float direction(float grad, State& s) const {
    s.square = beta2 * s.square + (1 - beta2) * grad * grad;
    s.mean = beta1 * s.mean + (1 - beta1) * grad / (sqrtf(s.square * square_correction) + eps);
    return s.mean * mean_correction;
  }
};

RHEA_REGISTER_ELEMENTWISE_OPTIMIZER("laprop", LaProp);

}  // namespace
