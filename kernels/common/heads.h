#pragma once

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

/// [batch, length, heads, size] as a launcher takes it, with strides in elements. A head's channels are contiguous.
struct HeadsView {
  void* data;
  int batch, length, heads, size;
  int64_t batch_stride, token_stride, head_stride;

  template <class T>
  RHEA_HOST_DEVICE T* at(int64_t row, int64_t token, int64_t head) const {
    return static_cast<T*>(data) + row * batch_stride + token * token_stride + head * head_stride;
  }
};

/// Of a tensor with those four axes.
HeadsView view_of(const auto& x) {
  const auto size = [&](int axis) { return static_cast<int>(x.size(axis)); };
  return {x.data_ptr(), size(0), size(1), size(2), size(3), x.stride(0), x.stride(1), x.stride(2)};
}

}  // namespace rhea::kernels
