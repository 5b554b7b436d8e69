#pragma once

#include "rhea/framework/nn/float8_product.h"

namespace rhea {

/// The head's three products for chunks of tokens, in the compute dtype or, with `float8`, in FP8:
///   logits = x W^T + b    dW += g^T x    dx = g W, where g is the logits' gradient
/// The weight must be gathered while this lives.
class HeadProducts {
 public:
  HeadProducts(Weight& weight, const Float8Product* float8, bool takes_gradients);

  /// Room for this many tokens' logits, in the layout that suits the products.
  Tensor new_logits(int64_t tokens) const;

  void forward(const Tensor& logits, const Tensor& x, const OptionalTensor& bias) const;
  void backward(const Tensor& grad_x, const Tensor& grad_logits, const Tensor& x) const;

 private:
  Weight& weight_;
  const Float8Product* float8_;
  kernels::Quantized codes_;
};

}  // namespace rhea
