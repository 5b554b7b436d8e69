// AdEMAMix (Pagliardini et al. 2024, arXiv:2409.03137): Adam with a second, much slower mean of the gradients.
#include <cmath>

#include "rhea/framework/optim/rule.h"

namespace rhea {
namespace {

struct AdEMAMix {
  static constexpr StepOptions kDefaults{.lr = 1e-3, .weight_decay = 0};
  float beta1 = 0.9F, beta2 = 0.999F, alpha = 2, eps = 1e-8F;
  int alpha_warmup = 0, beta3_warmup = 0;
  float fast_life = 0, slow_life = 0;  // -1 / ln(beta), which is the half-life over ln 2.
  float fast_correction = 1, square_correction = 1, slow_rate = 0, slow_weight = 0;

  void describe(Schema& s) {
    double beta3 = 0.9999;  // A float would keep only three digits of 1 - beta3.
    s.field("beta1", beta1, "Share of the fast mean kept each step").in_half_open(0, 1);
    s.field("beta2", beta2, "Share of the mean squared gradient kept each step").in_half_open(0, 1);
    s.field("beta3", beta3, "Share of the slow mean kept each step").in_half_open(0, 1);
    s.field("alpha", alpha, "Weight of the slow mean").at_least(0);
    s.field("alpha_warmup", alpha_warmup, "Updates over which alpha rises from 0; usually the whole run").at_least(0);
    s.field("beta3_warmup", beta3_warmup, "Updates over which the slow half-life rises from the fast one; likewise")
        .at_least(0);
    s.field("eps", eps, "Added to the denominator").in_fp32().above(0);
    const auto life = [](double beta) { return static_cast<float>(-1 / std::log(std::max(beta, 1e-8))); };
    fast_life = life(beta1);
    slow_life = life(beta3);
  }

  struct State {
    float fast, slow, mean_square;
  };

  RHEA_HOST_DEVICE void begin(int step) {
    const auto t = static_cast<float>(step);
    const auto progress = [&](int warmup) { return step < warmup ? t / static_cast<float>(warmup) : 1; };
    fast_correction = 1 / (1 - powf(beta1, t));
    square_correction = 1 / (1 - powf(beta2, t));
    slow_rate = -expm1f(-1 / (fast_life + progress(beta3_warmup) * (slow_life - fast_life)));  // 1 - beta3(t)
    slow_weight = alpha * progress(alpha_warmup);
  }

  RHEA_HOST_DEVICE float direction(float grad, State& s) const {
    s.fast = beta1 * s.fast + (1 - beta1) * grad;
    s.slow += slow_rate * (grad - s.slow);  // It has no bias correction.
    s.mean_square = beta2 * s.mean_square + (1 - beta2) * grad * grad;
    return (s.fast * fast_correction + slow_weight * s.slow) / (sqrtf(s.mean_square * square_correction) + eps);
  }
};

RHEA_REGISTER_ELEMENTWISE_OPTIMIZER("ademamix", AdEMAMix);

}  // namespace
}  // namespace rhea
