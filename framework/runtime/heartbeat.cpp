#include "rhea/framework/runtime/heartbeat.h"

#include <ATen/ATen.h>

#include <atomic>

#if RHEA_WITH_CUDA
#include <c10/cuda/CUDAStream.h>
#endif

namespace rhea {

Heartbeat::Heartbeat(at::Device device)
    : one_(at::ones({1}, at::device(device).dtype(at::kInt))),
      seen_(at::zeros({1}, at::TensorOptions(at::kInt).pinned_memory(device.is_cuda()))) {}

void Heartbeat::queue() const {
  if (one_.is_cpu()) return std::atomic_ref(*seen_.data_ptr<int>()).store(1);
#if RHEA_WITH_CUDA
  // Not copy_(), which has the pinned allocator record an event for each use.
  C10_CUDA_CHECK(cudaMemcpyAsync(seen_.data_ptr(), one_.data_ptr(), sizeof(int), cudaMemcpyDeviceToHost,
                                 c10::cuda::getCurrentCUDAStream()));
#endif
}

bool Heartbeat::take() const { return std::atomic_ref(*seen_.data_ptr<int>()).exchange(0) != 0; }

}  // namespace rhea
