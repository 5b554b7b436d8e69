#include "rhea/framework/metrics/readback.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "rhea/framework/base/error.h"

namespace rhea {

Readback::Mark Readback::mark() const {
  Mark now{.time = std::chrono::steady_clock::now()};
  if (device_.is_cuda()) {
    now.event = std::make_shared<c10::Event>(device_.type(), c10::EventFlag::BACKEND_DEFAULT);  // With timing.
    now.event->record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
  }
  return now;
}

void Readback::start_clock() {
  if (queue_.empty()) last_ = mark();
}

void Readback::push(StepMetrics metrics, const Tensor& results) {
  const Tensor host = at::empty(results.sizes(), at::TensorOptions(at::kDouble).pinned_memory(device_.is_cuda()));
  host.copy_(results, /*non_blocking=*/true);
  const Mark begin = std::exchange(last_, mark());
  queue_.push_back({std::move(metrics), host, begin, last_});
}

StepMetrics& Readback::newest() {
  if (queue_.empty()) throw Error("a value cannot be reported once its step's metrics have been delivered");
  return queue_.back().metrics;
}

StepMetrics Readback::pop() {
  Entry entry = std::move(queue_.front());
  queue_.pop_front();
  StepMetrics& metrics = entry.metrics;
  if (entry.end.event) {
    entry.end.event->synchronize();
    metrics.step_ms = entry.begin.event->elapsedTime(*entry.end.event);
  } else {
    metrics.step_ms = std::chrono::duration<double, std::milli>(entry.end.time - entry.begin.time).count();
  }
  read_({entry.results.const_data_ptr<double>(), static_cast<size_t>(entry.results.numel())}, metrics);
  return metrics;
}

}  // namespace rhea
