// Tensors that are offloaded to the host, and how much memory the host has for them.
//
// An offloaded tensor belongs to the GPU like any other, but its bytes lie in pinned host memory that is mapped into
// the GPU's address space. So any kernel reads and writes it in place, over the link to the host, in a graph too. That
// suits work which touches each element once, such as an update.
#pragma once

#include <filesystem>

#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// On the CPU it is ordinary memory, and a plan does not count it as the device's.
Tensor offloaded_zeros(at::IntArrayRef shape, const at::TensorOptions& options);

/// Whether it is such a tensor, or a view of one.
bool is_offloaded(const Tensor& tensor);

/// Of all that this thread has offloaded so far.
int64_t offloaded_bytes();

/// What this process could still take without being killed: the least that the machine and any of its control groups
/// allow. `root` has proc/ and sys/.
double available_host_bytes(const std::filesystem::path& root = "/");

}  // namespace rhea
