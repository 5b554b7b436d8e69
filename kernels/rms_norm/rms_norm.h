#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

constexpr int64_t kMaxNormWidth = 16384;

struct RmsNormResult {
  Tensor normed;       ///< sum * inverse_rms * (offset + weight), computed in fp32 and rounded once.
  Tensor sum;          ///< x + addend, rounded before it is normalised; x itself when there is no addend.
  Tensor inverse_rms;  ///< fp32 [rows]: 1 / sqrt(mean(sum^2) + eps).
};

/// A residual addition and an RMS norm in one pass. x, addend: contiguous [rows, width]; weight: [width]; one dtype.
/// With a range (see float8.h), `normed` is quantized.
RmsNormResult add_rms_norm(const Tensor& x, const OptionalTensor& addend, const Tensor& weight, double eps,
                           const OptionalTensor& range = {}, double offset = 0);

/// The transpose of what add_rms_norm gave with this range and no offset, from what it saved.
Operand transposed_rms_norm(const Tensor& sum, const Tensor& inverse_rms, const Tensor& weight, const Tensor& range);

struct RmsNormGradients {
  Tensor input;   ///< Of x and of the addend alike; includes grad_sum.
  Tensor weight;  ///< fp32, summed in a fixed order.
};

RmsNormGradients add_rms_norm_backward(const Tensor& grad_normed, const OptionalTensor& grad_sum, const Tensor& sum,
                                       const Tensor& inverse_rms, const Tensor& weight, double offset = 0);

}  // namespace rhea::kernels
