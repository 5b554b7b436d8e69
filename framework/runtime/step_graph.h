#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/Device.h>

#include <cstring>

#include "rhea/framework/base/log.h"
#include "rhea/framework/config/schema.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// Runs a step function again and again, as one CUDA graph where it can.
///
/// The first call is an ordinary step that doubles as the warm-up. The second captures, which executes nothing, and
/// then replays. So neither costs a batch or an update. Whatever varies between steps must live in device tensors.
///
/// A step that makes the host wait for the device cannot be captured. The first call finds that out and names the
/// cause: as an error if the graph was demanded, and under `auto` as a warning, after which steps run uncaptured.
class StepGraph {
 public:
  StepGraph(std::function<void()> step, Toggle mode, c10::Device device, Logger& logger);
  ~StepGraph();
  StepGraph(const StepGraph&) = delete;
  StepGraph& operator=(const StepGraph&) = delete;

  void run();
  bool is_captured() const;

 private:
  class Capture;

  std::function<void()> step_;
  std::unique_ptr<Capture> capture_;
};

/// A struct whose fields are all of the type Number, kept on the device as one tensor. A kernel reads it as the struct,
/// and ATen code reaches a field by name: `control[&UpdateControl::skip]`.
template <class Struct, class Number = float>
class DeviceStruct {
 public:
  static constexpr int64_t kFields = sizeof(Struct) / sizeof(Number);

  /// All zeros.
  explicit DeviceStruct(at::Device device) : fields_(at::zeros({kFields}, kOptions.device(device))) {}

  /// Views the first kFields elements of `memory`.
  explicit DeviceStruct(const Tensor& memory) : fields_(memory.narrow(0, 0, kFields)) {}

  /// A view with no axes, for reading or writing.
  Tensor operator[](Number Struct::* field) const {
    const Struct any{};
    return fields_[(reinterpret_cast<const char*>(&(any.*field)) - reinterpret_cast<const char*>(&any)) /
                   static_cast<int64_t>(sizeof(Number))];
  }

  /// `value` has one element, of any dtype.
  void set(Number Struct::* field, const Tensor& value) const { (*this)[field].copy_(value.detach().squeeze()); }

  /// Queues a copy of all fields from the host.
  void set(const Struct& values) const {
    const Tensor host = at::empty({kFields}, kOptions.pinned_memory(fields_.is_cuda()));
    std::memcpy(host.data_ptr(), &values, sizeof(Struct));
    fields_.copy_(host, /*non_blocking=*/true);
  }

  const Tensor& tensor() const { return fields_; }

 private:
  static inline const at::TensorOptions kOptions = at::dtype<Number>();

  Tensor fields_;
};

/// Runs work that belongs to the first step alone, such as a trial or a compilation. It may wait for the device.
void run_unwatched(const std::function<void()>& work);

// Small copies between the host and the device, for what the ranks must settle in the first step: that step is the
// graph's warm-up, and neither function counts as a wait that would forbid the capture. So later steps must not call
// them.

/// For the meta device, which holds no values, the tensor stays on the host.
Tensor copy_to_device(const Tensor& host, at::Device device);

/// Waits for the device.
Tensor copy_to_host(const Tensor& tensor);

}  // namespace rhea
