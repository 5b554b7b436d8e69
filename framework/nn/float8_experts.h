#pragma once

#include "rhea/framework/nn/float8_product.h"
#include "rhea/kernels/float8_matmul/float8_matmul.h"

namespace rhea {

struct ExpertGradients {
  Tensor inputs;                       ///< Of each row.
  kernels::HiddenUnitGradients units;  ///< In FP8, as in Float8UnitGradients::wide.
};

/// The products of Experts in E4M3, outside autograd. All experts of a layer share each range.
/// Tokens are quantized once, before they are sorted, so `x` and `grad_y` below are codes with a row for each token.
class Float8Experts {
 public:
  Float8Experts(Float8Scales& scales, Weight& gate_up, Weight& down);

  Tensor quantize_input(const Tensor& x) const;
  Tensor quantize_gradient(const Tensor& grad_y) const;

  /// gate_up, and the hidden units as codes.
  kernels::Float8Units units(const Tensor& x, const kernels::Routing& routing) const;

  /// The output of each row.
  Tensor output(const Tensor& hidden, const Tensor& ends) const;

  /// It also adds to the two weights' gradients.
  ExpertGradients backward(const Tensor& grad_y, const Tensor& x, const Tensor& gate_up,
                           const kernels::Routing& routing) const;

 private:
  Weight &gate_up_, &down_;
  Float8Product first_, second_;
};

}  // namespace rhea
