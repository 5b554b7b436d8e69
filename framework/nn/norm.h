#pragma once

#include "rhea/framework/nn/activation.h"
#include "rhea/framework/nn/float8_scales.h"
#include "rhea/framework/nn/module.h"
#include "rhea/framework/nn/residual.h"

namespace rhea {

class RmsNorm : public Module {
 public:
  RmsNorm(const Scope& scope, int64_t dim, double eps);

  /// Also completes the stream's pending addition.
  Tensor operator()(Residual& x);
  Tensor operator()(const Tensor& x);

  /// The same, for a result that only a Linear reads. In FP8 the norm's own kernel then quantizes it.
  Activation for_linear(Residual& x);

 private:
  Activation normalise(Residual& x, Float8Scales* float8);

  Weight& weight_;
  double eps_;
  Float8Scales::Slot slot_;
};

}  // namespace rhea
