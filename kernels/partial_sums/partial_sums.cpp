#include "rhea/kernels/partial_sums/partial_sums.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/partial_sums/launch.h"

namespace rhea::kernels {

Tensor sum_partials(const Tensor& partials) {
  ArgCheck("sum_partials")("partials", partials).dtype(at::kFloat).contiguous();
  if (!partials.is_cuda()) return partials.sum(0);
  Tensor sums = partials.new_empty(partials.sizes().slice(1));
  RHEA_LAUNCH(sums, launch_sum_partials, address<float>(sums), address<float>(partials), partials.size(0),
              sums.numel());
  return sums;
}

}  // namespace rhea::kernels
