#include "rhea/kernels/common/own_expert_kernels.h"

#include <c10/util/env.h>

namespace rhea::kernels {

bool& own_expert_kernels() {
  static bool are_on = c10::utils::check_env("RHEA_OWN_EXPERT_KERNELS").value_or(false);
  return are_on;
}

}  // namespace rhea::kernels
