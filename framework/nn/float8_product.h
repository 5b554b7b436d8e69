#pragma once

#include "rhea/framework/nn/activation.h"
#include "rhea/framework/nn/float8_scales.h"
#include "rhea/framework/nn/weight.h"

namespace rhea {

/// x @ W^T and its two derivatives in E4M3, outside autograd. Experts take only the ranges and the matrix from it.
class Float8Product {
 public:
  /// Throws InputError if the weight's sides do not suit FP8.
  Float8Product(Float8Scales& scales, Weight& weight, Float8Scales::Part part = Float8Scales::Part::kLinears);

  /// For kernels that quantize what they make: each calls `make` with the range of x, or of the output's gradient.
  template <class Make>
  auto with_input_range(const Make& make) const {
    return scales_.with_range(input_, make);
  }
  template <class Make>
  auto with_gradient_range(const Make& make) const {
    return scales_.with_range(gradient_, make);
  }

  Tensor input_range() const { return scales_.range(input_); }
  Tensor gradient_range() const { return scales_.range(gradient_); }

  Float8Input input(const Activation& x) const;
  Float8Input input(const Tensor& x, const Tensor& codes) const;  ///< With codes that x's own kernel has made.
  kernels::Quantized gradient(const Tensor& grad) const;

  Tensor forward(const kernels::Float8& x, const OptionalTensor& bias = {}) const;
  Tensor input_gradient(const kernels::Quantized& grad) const;
  void add_weight_gradient(const kernels::Quantized& grad, const kernels::Float8& transposed_x) const;

  /// The weight, with all its axes but the last taken as one.
  kernels::Float8 matrix(kernels::Layouts layout) const;

 private:
  kernels::Quantized quantize(const Tensor& x, Float8Scales::Slot slot, kernels::Layouts layouts) const;
  Tensor multiply(const kernels::Float8& a, const kernels::Float8& b, const kernels::Float8Sum& sum) const;

  Float8Scales& scales_;
  Weight& weight_;
  Float8Scales::Part part_;
  Float8Scales::Slot input_, matrix_, gradient_;
};

}  // namespace rhea
