// Operations on lists of contiguous tensors of any length and alignment. A list has one dtype (fp32, fp16 or bf16) and
// lies on the flag's device. The flag is one int32 element: these functions set it to 1, and never read or clear it.
#pragma once

#include <variant>

#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// A number, or one fp32 element on the tensors' device. That is read when the kernel runs, so a captured graph sees
/// later values.
using ScaleFactor = std::variant<float, Tensor>;

/// outputs[k] = inputs[k] * scale, computed in fp32 and cast. An output may be its input.
/// Sets the flag if an input, the scale or a result is not finite; such values pass through.
void multi_tensor_scale(const Tensors& inputs, const Tensors& outputs, const ScaleFactor& scale, const Tensor& flag);

struct L2Norms {
  Tensor total;       ///< fp32 scalar.
  Tensor per_tensor;  ///< fp32 [tensors], on request.
};

/// The norm of scale * tensors, summed in fp32 in a fixed order. Sets the flag if it is not finite.
L2Norms multi_tensor_l2_norm(const Tensors& tensors, const ScaleFactor& scale, const Tensor& flag,
                             bool per_tensor = false);

}  // namespace rhea
