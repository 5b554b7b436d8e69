// A kernel that stands in for one of NCCL's: it takes a GPU's time, multiprocessors and memory bandwidth as a
// collective does, and reaches no other GPU. On the CPU the calling thread copies and sleeps.
#pragma once

#include "rhea/kernels/common/tensor.h"
#include "rhea/kernels/link/launch.h"

namespace rhea::kernels {

/// Fills `to` from `from`, as LinkCopy describes. Both are contiguous.
LinkCopy link_copy(const Tensor& to, const Tensor& from, bool varies = false);

/// Makes the copies, and lasts for `seconds`, on the current stream.
void occupy_link(at::Device device, const std::vector<LinkCopy>& copies, double seconds);

/// Holds the current stream up for a time that differs at each run, even of one graph.
void pause_at_random(at::Device device, double most_seconds);

/// Writes the device's time into one int64, when the current stream gets there.
void read_clock_into(const Tensor& nanoseconds);

}  // namespace rhea::kernels
