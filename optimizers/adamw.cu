// AdamW (Loshchilov and Hutter 2019, arXiv:1711.05101).
#include <cmath>

#include "rhea/framework/optim/rule.h"

namespace rhea {
namespace {

struct AdamW {
  static constexpr StepOptions kDefaults{.lr = 8e-4, .weight_decay = 0.1};
  float beta1 = 0.9F, beta2 = 0.95F, eps = 1e-8F;
  float mean_correction = 1, square_correction = 1;

  void describe(Schema& s) {
    s.field("beta1", beta1, "Share of the mean gradient kept each step").in_half_open(0, 1);
    s.field("beta2", beta2, "Share of the mean squared gradient kept each step").in_half_open(0, 1);
    s.field("eps", eps, "Added to the denominator").in_fp32().above(0);
  }

  struct State {
    float mean, mean_square;
  };

  RHEA_HOST_DEVICE void begin(int step) {
    mean_correction = 1 / (1 - powf(beta1, static_cast<float>(step)));
    square_correction = 1 / (1 - powf(beta2, static_cast<float>(step)));
  }

  RHEA_HOST_DEVICE float direction(float grad, State& s) const {
    s.mean = beta1 * s.mean + (1 - beta1) * grad;
    s.mean_square = beta2 * s.mean_square + (1 - beta2) * grad * grad;
    return s.mean * mean_correction / (sqrtf(s.mean_square * square_correction) + eps);
  }
};

RHEA_REGISTER_ELEMENTWISE_OPTIMIZER("adamw", AdamW);

}  // namespace
}  // namespace rhea
