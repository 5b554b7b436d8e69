// Small copies between the host and the device, for what the ranks must settle in the first step: that step is the
// graph's warm-up, and neither function counts as a wait that would forbid the capture. So later steps must not call
// them.
#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// For the meta device, which holds no values, the tensor stays on the host.
Tensor copy_to_device(const Tensor& host, at::Device device);

/// Waits for the device.
Tensor copy_to_host(const Tensor& tensor);

}  // namespace rhea
