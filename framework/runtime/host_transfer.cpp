#include "rhea/framework/runtime/host_transfer.h"

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace rhea {
namespace {

Tensor pinned_like(const Tensor& tensor) {
  return at::empty(tensor.sizes(), at::TensorOptions(tensor.dtype()).pinned_memory(true));
}

}  // namespace

Tensor copy_to_device(const Tensor& host, at::Device device) {
  return device.is_cuda() ? pinned_like(host).copy_(host).to(device, /*non_blocking=*/true) : host;
}

Tensor copy_to_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  Tensor host = pinned_like(tensor).copy_(tensor, /*non_blocking=*/true);
  c10::Event copied(at::kCUDA);  // LibTorch reports a wait for a stream to StepGraph, but not a wait for an event.
  copied.record(c10::impl::VirtualGuardImpl(at::kCUDA).getStream(tensor.device()));
  copied.synchronize();
  return host;
}

}  // namespace rhea
