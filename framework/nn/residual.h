#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// The residual stream. `x += branch` puts the addition off, so that the next norm does it in the same pass.
class Residual {
 public:
  explicit Residual(Tensor x) : terms_{std::move(x)} {}
  explicit Residual(Tensors terms) : terms_(std::move(terms)) {}

  Residual& operator+=(const Tensor& branch) {
    terms_ = {value(), branch};
    return *this;
  }

  const Tensor& value() {
    if (terms_.size() > 1) terms_ = {terms_[0].add(terms_[1])};
    return terms_[0];
  }

  /// One tensor, or two whose sum is the value.
  const Tensors& terms() const { return terms_; }

 private:
  Tensors terms_;
};

}  // namespace rhea
