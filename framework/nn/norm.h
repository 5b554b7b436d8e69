#pragma once

#include "rhea/framework/nn/module.h"
#include "rhea/framework/nn/residual.h"

namespace rhea {

class RmsNorm : public Module {
 public:
  RmsNorm(const Scope& scope, int64_t dim, double eps);

  /// Also completes the stream's pending addition.
  Tensor operator()(Residual& x);
  Tensor operator()(const Tensor& x);

 private:
  Weight& weight_;
  double eps_;
};

}  // namespace rhea
