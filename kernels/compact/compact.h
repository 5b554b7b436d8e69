// Tensors of fp32 numbers that are kept in fewer bytes. formats.h explains the formats.
#pragma once

#include "rhea/kernels/common/tensor.h"
#include "rhea/kernels/compact/formats.h"

namespace rhea::kernels {

class ArgCheck;

/// The dtypes say which Storage it has:
///
///   data          extra
///   fp32 or bf16  none
///   bf16          int16 or int8 of the same shape: the rests of split numbers
///   int8          bf16 [runs, blocks]: the scales. The numbers are that many equal runs, and each starts a new block.
struct CompactTensor {
  Tensor data;
  OptionalTensor extra;

  /// `data` itself if that is fp32, and otherwise a new tensor.
  Tensor float32() const;

  /// In a plain dtype that loses nothing: `data` itself if there is no `extra`, and otherwise a new tensor.
  Tensor decoded() const;
  at::ScalarType decoded_dtype() const;

  /// Writes fp32 or bf16 `values`, which may be `data` itself. They are rounded to nearest, or stochastically under the
  /// seed `step`, which is one fp32 number on the device.
  void store(const Tensor& values, const OptionalTensor& step = {}) const;

  /// Along axis 0. For 8-bit numbers, that axis must count the runs.
  CompactTensor narrow(int64_t first, int64_t count) const;

  /// For a kernel, from element `first` on. For 8-bit numbers that must be the start of a run.
  Stored stored(int64_t first = 0) const;

  /// That it is one of the above, and contiguous.
  void check(const ArgCheck& check) const;
};

/// sum += term for a bf16 `sum`, without the bias of rounding to nearest, which loses every term below 2^-9 of the sum.
void add_stochastically(const Tensor& sum, const Tensor& term, int64_t seed);

}  // namespace rhea::kernels
