// Takes one name twice.
#include "rhea/framework/optim/rule.h"

namespace {

struct Descent {
  struct State {};
  void describe(rhea::Schema& /*s*/) {}
  RHEA_HOST_DEVICE float direction(float grad, State& /*s*/) const { return grad; }
};

RHEA_REGISTER_ELEMENTWISE_OPTIMIZER("twin", Descent);
RHEA_REGISTER_ELEMENTWISE_OPTIMIZER("Twin", Descent);

}  // namespace
