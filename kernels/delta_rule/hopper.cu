#include "rhea/kernels/common/hopper_tiles.cuh"
#include "rhea/kernels/delta_rule/passes.cuh"

namespace rhea::kernels {

void launch_delta_rule_on_hopper(const DeltaRuleArgs& args, Stream stream) {
  delta::forward<hopper::HopperOps>(args, stream);
}

void launch_delta_rule_backward_on_hopper(const DeltaRuleBackwardArgs& args, Stream stream) {
  delta::backward<hopper::HopperOps>(args, stream);
}

}  // namespace rhea::kernels
