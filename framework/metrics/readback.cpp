#include "rhea/framework/metrics/readback.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <numeric>
#include <span>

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
  const auto* results = entry.results.const_data_ptr<double>();
  metrics.loss = results[kLoss];
  metrics.grad_norm = results[kGradNorm];
  metrics.loss_scale = results[kLossScale];
  metrics.stop_requested = results[kStopVotes] > 0;
  metrics.skipped = static_cast<int64_t>(results[kSkipped]);
  metrics.consecutive_skips = static_cast<int64_t>(results[kConsecutiveSkips]);
  for (const double* layer = results + kStepResults; layer < results + entry.results.numel();) {
    const std::span<const double> load(layer + 2, static_cast<size_t>(layer[0]));
    const double mean = std::accumulate(load.begin(), load.end(), 0.0) / layer[0];
    metrics.expert_imbalance = std::fmax(metrics.expert_imbalance, std::ranges::max(load) / mean);
    metrics.dropped_choices += static_cast<int64_t>(layer[1]);
    metrics.expert_load.emplace_back(load.begin(), load.end());
    layer += 2 + load.size();
  }
  return metrics;
}

}  // namespace rhea
