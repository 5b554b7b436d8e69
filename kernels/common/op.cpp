#include "rhea/kernels/common/op.h"

#if RHEA_WITH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace rhea::kernels {

using Arg = ArgCheck::Arg;

Arg::Arg(std::string_view op, std::string_view name, const Tensor& tensor) : op_(op), name_(name), tensor_(&tensor) {
  ArgCheck(op).that(tensor.defined(), name, " is undefined");
}

template <class Actual, class Expected>
Arg& Arg::expect(bool holds, std::string_view property, const Actual& actual, const Expected& expected) {
  ArgCheck(op_).that(holds, name_, " has ", property, " ", actual, "; expected ", expected);
  return *this;
}

Arg& Arg::dims(int64_t count) { return expect(tensor_->dim() == count, "a number of axes of", tensor_->dim(), count); }

Arg& Arg::shape(at::IntArrayRef sizes) { return expect(tensor_->sizes() == sizes, "shape", tensor_->sizes(), sizes); }

Arg& Arg::dtype(at::ScalarType type) {
  return expect(tensor_->scalar_type() == type, "dtype", tensor_->scalar_type(), type);
}

Arg& Arg::floating() {
  const at::ScalarType type = tensor_->scalar_type();
  return expect(type == at::kFloat || type == at::kHalf || type == at::kBFloat16, "dtype", type,
                "Float, Half or BFloat16");
}

Arg& Arg::scalar(at::ScalarType type) {
  return dtype(type).expect(tensor_->numel() == 1, "shape", tensor_->sizes(), "one element");
}

Arg& Arg::contiguous() { return expect(tensor_->is_contiguous(), "strides", tensor_->strides(), "contiguous ones"); }

Arg& Arg::beside(const Tensor& other) {
  return expect(tensor_->device() == other.device(), "device", tensor_->device(), other.device());
}

Arg& Arg::like(const Tensor& other) { return beside(other).dtype(other.scalar_type()); }

Dtype dtype_of(const Tensor& tensor) {
  if (tensor.scalar_type() == at::kBFloat16) return Dtype::kBFloat16;
  if (tensor.scalar_type() == at::kHalf) return Dtype::kFloat16;
  ArgCheck("dtype_of")("tensor", tensor).floating();
  return Dtype::kFloat32;
}

bool is_aligned(const Tensor& tensor) {
  constexpr int kBytes = 16;
  const auto fits = [&](int64_t stride) {
    return stride == 1 || (stride > 0 && stride * tensor.element_size() % kBytes == 0);
  };
  return std::ranges::count(tensor.strides(), 1) == 1 && std::ranges::all_of(tensor.strides(), fits) &&
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kBytes == 0;
}

bool has_hopper_kernels(const Tensor& tensor) { return RHEA_WITH_HOPPER != 0 && is_hopper(tensor); }

#if RHEA_WITH_CUDA
Stream stream_of(const Tensor& tensor) { return c10::cuda::getCurrentCUDAStream(tensor.device().index()).stream(); }
int multiprocessors_of(const Tensor& tensor) {
  return at::cuda::getDeviceProperties(tensor.device().index())->multiProcessorCount;
}
int major_capability_of(const Tensor& tensor) {
  return tensor.is_cuda() ? at::cuda::getDeviceProperties(tensor.device().index())->major : 0;
}
#else
int major_capability_of(const Tensor& /*tensor*/) { return 0; }
Stream stream_of(const Tensor& /*tensor*/) { return nullptr; }
int multiprocessors_of(const Tensor& /*tensor*/) { return 0; }
#endif

}  // namespace rhea::kernels
