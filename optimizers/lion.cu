// Lion (Chen et al. 2023, arXiv:2302.06675).
#include "rhea/framework/optim/rule.h"

namespace rhea {
namespace {

struct Lion {
  float beta1 = 0.9F, beta2 = 0.95F;

  void describe(Schema& s) {
    s.field("beta1", beta1, "Share of momentum in the step's direction").in_half_open(0, 1);
    s.field("beta2", beta2, "Share of momentum kept after a step").in_half_open(0, 1);
  }

  struct State {
    float momentum;
  };

  RHEA_HOST_DEVICE float direction(float grad, State& s) const {
    const float blend = beta1 * s.momentum + (1 - beta1) * grad;  // Needs last step's momentum, so it goes first.
    s.momentum = beta2 * s.momentum + (1 - beta2) * grad;
    return blend > 0 ? 1.0F : blend < 0 ? -1.0F : 0.0F;
  }
};

RHEA_REGISTER_ELEMENTWISE_OPTIMIZER("lion", Lion);

}  // namespace
}  // namespace rhea
