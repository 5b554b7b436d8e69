// Schedule-Free AdamW (Defazio et al. 2024, arXiv:2405.15682). z takes Adam's steps, without momentum, and x is a
// weighted mean of all z so far. The model's weights are y = beta1 x + (1 - beta1) z, and x is what is evaluated.
#include <cmath>

#include "rhea/framework/optim/rule.h"

namespace rhea {
namespace {

struct ScheduleFree {
  static constexpr StepOptions kDefaults{.lr = 2.5e-3, .weight_decay = 0};
  float beta1 = 0.9F, beta2 = 0.999F, eps = 1e-8F, step_power = 0, lr_power = 2;
  float lr = 0, weight_decay = 0, newest_share = 0, square_correction = 1, beta1_growth = 0;

  void describe(Schema& s) {
    s.field("beta1", beta1, "Share of the averaged weights in those at which gradients are taken").above(0).below(1);
    s.field("beta2", beta2, "Share of the mean squared gradient kept each step").in_half_open(0, 1);
    s.field("eps", eps, "Added to the denominator").in_fp32().above(0);
    s.field("r", step_power, "A step's weight in the average is step^r x (the highest rate so far)^weight_lr_power")
        .between(0, 16);
    s.field("weight_lr_power", lr_power, "See r").between(0, 16);
  }

  struct State {
    float z, mean_square;
  };

  struct Scalars {
    double highest_lr, newest_weight, total_weight;
    double beta1,
        beta1_before;  // With which y is made in this step, and was before it. A ramp or a resume may change it.
  };

  RHEA_HOST_DEVICE State first_state(float weight) const { return {weight, 0}; }

  RHEA_HOST_DEVICE void advance(const StepInfo& now, Scalars& s) const {
    s.highest_lr = fmax(s.highest_lr, double{now.lr});
    s.newest_weight = pow(static_cast<double>(now.step), double{step_power}) * pow(s.highest_lr, double{lr_power});
    s.total_weight += s.newest_weight;
    s.beta1_before = now.step == 1 ? beta1 : s.beta1;
    s.beta1 = beta1;
  }

  RHEA_HOST_DEVICE void begin(const StepInfo& now, const Scalars& s) {
    lr = now.lr;
    weight_decay = now.weight_decay;
    newest_share = s.total_weight > 0 ? static_cast<float>(s.newest_weight / s.total_weight) : 0;
    beta1_growth = static_cast<float>(s.beta1 / s.beta1_before - 1);
    square_correction = 1 / (1 - powf(beta2, static_cast<float>(now.step)));
  }

  RHEA_HOST_DEVICE float next_weight(float grad, float y, State& s) const {
    s.mean_square = beta2 * s.mean_square + (1 - beta2) * grad * grad;
    const float step = lr * (grad / (sqrtf(s.mean_square * square_correction) + eps) + weight_decay * y);
    y += beta1_growth * (y - s.z);
    y += newest_share * (s.z - y) - (1 - beta1 * (1 - newest_share)) * step;
    s.z -= step;
    return y;
  }

  RHEA_HOST_DEVICE float evaluated(float y, const State& s, const Scalars& scalars) const {
    return y + (1 - 1 / static_cast<float>(scalars.beta1)) * (s.z - y);
  }
};

RHEA_REGISTER_ELEMENTWISE_OPTIMIZER("schedule_free", ScheduleFree);

}  // namespace
}  // namespace rhea
