#include "rhea/framework/parallel/input_offload.h"

#include <ATen/ATen.h>

#include "rhea/framework/runtime/host_memory.h"

namespace rhea {

InputOffload::Parked::Parked(InputOffload& owner, const Tensor& input)
    : owner_(owner), previous_(owner.last_), on_device_(input.detach().contiguous()) {
  const auto found = owner_.unused_.extract({input.sizes().vec(), input.scalar_type()});
  on_host_ = found ? found.mapped() : offloaded_zeros(input.sizes(), on_device_.options());
  wait_for_copy_ = owner_.stream_.run([&] { on_host_.copy_(on_device_, /*non_blocking=*/true); });
}

InputOffload::Parked::~Parked() {
  try {
    finish_copy();
  } catch (const c10::Error&) {
    return;  // The device has failed, and that has been reported.
  }
  owner_.unused_.emplace(Kind{on_host_.sizes().vec(), on_host_.scalar_type()}, on_host_);
}

void InputOffload::Parked::finish_copy() {
  if (wait_for_copy_) std::exchange(wait_for_copy_, {})();
}

void InputOffload::Parked::leave_device() {
  finish_copy();
  on_device_.reset();
}

void InputOffload::Parked::start_fetch() {
  if (on_device_.defined()) return;
  on_device_ = at::empty_like(on_host_);
  wait_for_copy_ = owner_.stream_.run([&] { on_device_.copy_(on_host_, /*non_blocking=*/true); });
}

Tensor InputOffload::Parked::fetch() {
  start_fetch();
  if (const std::shared_ptr<Parked> previous = previous_.lock()) previous->start_fetch();
  finish_copy();
  return std::exchange(on_device_, {});
}

std::shared_ptr<InputOffload::Parked> InputOffload::park(const Tensor& input) {
  const auto parked = std::make_shared<Parked>(*this, input);
  last_ = parked;
  return parked;
}

}  // namespace rhea
