#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cstring>

#include "rhea/kernels/common/tensor.h"

namespace rhea {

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

}  // namespace rhea
