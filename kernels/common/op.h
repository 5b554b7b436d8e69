// What an op's .cpp file needs: argument checks, registration with the dispatcher, and the way to its launcher.
//
// An op checks its arguments and allocates its results; then it runs its launcher on a GPU, its plain ATen twin on the
// CPU, and nothing on meta tensors. Ops enqueue on the current stream, never wait, and record no gradient.
#pragma once

#include <ATen/ATen.h>
#include <ATen/DeviceGuard.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <string_view>

#include "rhea/kernels/common/tensor.h"
#include "rhea/version.h"

namespace rhea::kernels {

/// Throws std::invalid_argument, as in "activate_backward: grad has shape [8, 512]; expected [8, 1024]".
class ArgCheck {
 public:
  class Arg {
   public:
    Arg(std::string_view op, std::string_view name, const Tensor& tensor);
    Arg& dims(int64_t count);
    Arg& shape(at::IntArrayRef sizes);
    Arg& dtype(at::ScalarType type);
    Arg& floating();  ///< fp32, fp16 or bf16.
    Arg& scalar(at::ScalarType type);
    Arg& contiguous();
    Arg& beside(const Tensor& other);  ///< On the same device.
    Arg& like(const Tensor& other);    ///< Same device and dtype.

   private:
    template <class Actual, class Expected>
    Arg& expect(bool holds, std::string_view property, const Actual& actual, const Expected& expected);

    std::string_view op_, name_;
    const Tensor* tensor_;
  };

  explicit ArgCheck(std::string_view op) : op_(op) {}
  Arg operator()(std::string_view name, const Tensor& tensor) const { return {op_, name, tensor}; }

  template <class... Words>
  void that(bool holds, const Words&... words) const {
    if (!holds) throw std::invalid_argument(c10::str(op_, ": ", words...));
  }

 private:
  std::string_view op_;
};

/// Defines the op for CPU, CUDA and meta tensors.
template <auto Function>
void define(torch::Library& library, const char* schema) {
  library.def(schema, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(Function)));
}

/// Calls a defined op through the dispatcher, so that profilers and tracers see it.
template <auto Function, class... Args>
auto call(const char* name, Args&&... args) {
  using Signature = std::remove_pointer_t<decltype(Function)>;
  static const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  return handle.call(std::forward<Args>(args)...);
}

Dtype dtype_of(const Tensor& tensor);
Stream stream_of(const Tensor& tensor);
int multiprocessors_of(const Tensor& tensor);
int major_capability_of(const Tensor& tensor);  ///< Of its GPU, and otherwise 0.
inline bool is_hopper(const Tensor& tensor) { return major_capability_of(tensor) == 9; }
bool has_hopper_kernels(
    const Tensor& tensor);  ///< Whether it is on Hopper, and this build has rhea's kernels for that.

/// Whether its address, and each stride but the one that is 1, are multiples of 16 bytes, as tensor copies need.
bool is_aligned(const Tensor& tensor);

template <class T = void>
T* address(const Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}
template <class T = void>
T* address(const OptionalTensor& tensor) {
  return tensor ? address<T>(*tensor) : nullptr;
}

}  // namespace rhea::kernels

/// Stands for a launcher that this build lacks. It is named, and not linked.
#define RHEA_NO_LAUNCH(tensor, launcher, ...) \
  TORCH_CHECK(sizeof((launcher(__VA_ARGS__, nullptr), 0)) == 0, "this rhea is built without " #launcher)

/// Calls launcher(arguments..., stream) on the GPU that holds `tensor`.
#if RHEA_WITH_CUDA
#define RHEA_LAUNCH(tensor, launcher, ...) \
  (c10::DeviceGuard((tensor).device()), launcher(__VA_ARGS__, ::rhea::kernels::stream_of(tensor)))
#else
#define RHEA_LAUNCH RHEA_NO_LAUNCH
#endif

/// The same behind has_hopper_kernels().
#if RHEA_WITH_HOPPER
#define RHEA_LAUNCH_ON_HOPPER RHEA_LAUNCH
#else
#define RHEA_LAUNCH_ON_HOPPER RHEA_NO_LAUNCH
#endif
