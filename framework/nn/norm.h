#pragma once

#include "rhea/framework/nn/blocks.h"
#include "rhea/framework/nn/matmul/matmul.h"

namespace rhea {

/// What multiplies a normalised value.
enum class NormGain : uint8_t {
  kWeight,         ///< w, which starts at 1.
  kOnePlusWeight,  ///< 1 + w in fp32, with w starting at 0. Weight decay then pulls the gain to 1.
  kNone,           ///< Nothing, and there is no parameter.
};

/// What the kernels add to the weight.
constexpr float offset_of(NormGain gain) { return gain == NormGain::kOnePlusWeight ? 1 : 0; }

class RmsNorm : public Module {
 public:
  RmsNorm(const Scope& scope, int64_t dim, double eps, NormGain gain = NormGain::kWeight);

  /// Also completes the stream's pending addition.
  Tensor operator()(Residual& x);

  /// Over the last axis, of a tensor of any shape.
  Tensor operator()(const Tensor& x);

  /// The same, for a result that only Linears read. If they take quantized inputs, the norm's own kernel makes those.
  Activation for_linear(Residual& x);

 private:
  Activation normalise(Residual& x, const Quantizer& quantizer);
  const Tensor& weight() const { return weight_ != nullptr ? weight_->value() : ones_; }

  Weight* weight_ = nullptr;
  Tensor ones_;  // In place of a weight.
  double eps_, offset_;
  const Quantizer& quantizer_;
};

}  // namespace rhea
