#pragma once

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

/// Adds an IF node to the graph that `stream` is capturing, and starts to capture the node's body on `body`.
/// `condition` is on the device. Returns false, and does nothing, below CUDA 12.4.
bool begin_conditional(const bool* condition, Stream stream, Stream body);
void end_conditional(Stream body);

}  // namespace rhea::kernels
