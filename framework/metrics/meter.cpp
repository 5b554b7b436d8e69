#include "rhea/framework/metrics/meter.h"

#include <utility>

#include "rhea/framework/runtime/device.h"

namespace rhea {

Meter::Meter(c10::Device device, double flops_per_token)
    : device_(device), flops_per_token_(flops_per_token), peak_flops_(device_info(device).peak_flops.value_or(NAN)) {}

void Meter::count(const StepMetrics& metrics) {
  counted_ = metrics;
  slowest_step_seconds_ = std::fmax(slowest_step_seconds_, metrics.step_ms / 1000);
  unlogged_ms_ += metrics.step_ms;
  unlogged_drops_ += metrics.dropped_choices;
}

const StepMetrics& Meter::log(const StepMetrics::Values& extra) {
  constexpr double kGib = 1 << 30;
  if (const int64_t steps = counted_.step - logged_.step; steps > 0) {
    const double tokens_per_step = static_cast<double>(counted_.tokens - logged_.tokens) / static_cast<double>(steps);
    logged_ = counted_;
    logged_.step_ms = std::exchange(unlogged_ms_, 0) / static_cast<double>(steps);
    logged_.tokens_per_s = tokens_per_step / logged_.step_ms * 1000;
    logged_.mfu = logged_.tokens_per_s * flops_per_token_ / peak_flops_;
    logged_.dropped_choices = std::exchange(unlogged_drops_, 0);
    const PeakMemory peak = peak_memory(device_);
    logged_.peak_gib = peak.allocated_bytes / kGib;
    logged_.reserved_gib = peak.reserved_bytes / kGib;
  }
  logged_.extra.insert(logged_.extra.end(), extra.begin(), extra.end());
  return logged_;
}

}  // namespace rhea
