#include "rhea/framework/runtime/side_stream.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

namespace rhea {
namespace {

c10::Stream current_stream(c10::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

}  // namespace

SideStream::SideStream(c10::Device device) {
  if (device.is_cuda())
    stream_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

std::function<void()> SideStream::run(const std::function<void()>& work) const {
  if (!stream_) {
    work();
    return [] {};
  }
  const c10::Device device = stream_->device();
  c10::Event ready(device.type());
  ready.record(current_stream(device));
  ready.block(*stream_);
  const c10::StreamGuard beside(*stream_);
  work();
  const auto done = std::make_shared<c10::Event>(device.type());
  done->record(*stream_);
  return [done, device] { done->block(current_stream(device)); };
}

}  // namespace rhea
