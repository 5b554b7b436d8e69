#pragma once

#include "support/support.h"

namespace rhea::test {

using Op = std::function<Tensors(const Tensors&)>;

inline constexpr std::array kDtypes{at::kFloat, at::kHalf, at::kBFloat16};

/// Twice the relative error of one rounding, or a sum's error in fp32.
inline double tolerance(at::ScalarType dtype) {
  return dtype == at::kFloat ? 1e-5 : dtype == at::kHalf ? 0x1p-10 : 0x1p-7;
}

inline Tensor random(at::IntArrayRef shape, at::ScalarType dtype) { return at::randn(shape).to(dtype); }

/// A copy that starts `offset` elements into its allocation.
inline Tensor placed(const Tensor& tensor, at::Device device, int64_t offset) {
  return at::empty({tensor.numel() + offset}, tensor.options().device(device))
      .slice(0, offset)
      .view_as(tensor)
      .copy_(tensor);
}

/// Compares an op on `device` with the expected results and with its twin on the CPU, at two alignments.
inline void check_op(at::Device device, const Tensors& inputs, const Op& op, const Tensors& expected, double limit,
                     bool misalign = true) {
  const Tensors twin = op(inputs);
  for (const int64_t offset : {0, misalign ? 1 : 8}) {
    Tensors moved;
    for (const Tensor& input : inputs) moved.push_back(placed(input, device, offset));
    const Tensors results = op(moved);
    ASSERT_EQ(results.size(), expected.size());
    for (size_t i = 0; i < results.size(); ++i) {
      EXPECT_TRUE(is_close(results[i], expected[i], limit)) << "result " << i << ", offset " << offset;
      EXPECT_TRUE(is_close(results[i], twin[i], limit)) << "result " << i << " against the twin";
    }
  }
}

}  // namespace rhea::test
