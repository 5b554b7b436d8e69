#include "rhea/kernels/common/ampere_tiles.cuh"
#include "rhea/kernels/delta_rule/passes.cuh"

namespace rhea::kernels {

void launch_delta_rule(const DeltaRuleArgs& args, Stream stream) { delta::forward<hopper::AmpereOps>(args, stream); }

void launch_delta_rule_backward(const DeltaRuleBackwardArgs& args, Stream stream) {
  delta::backward<hopper::AmpereOps>(args, stream);
}

}  // namespace rhea::kernels
