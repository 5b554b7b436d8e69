#pragma once

#include <map>
#include <string>

#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// All that passes from one block to the next: the residual stream, [tokens, dim], and any named side tensors.
///
/// `x += branch` puts the addition off, so that the next norm does it in the same pass over memory.
///
/// A side tensor is for what a later block needs beside the stream: the first embedding, a U-net's skip, a value
/// residual. Recomputation and pipelines see it here, and would not see it in a member of the model.
class Residual {
 public:
  using Sides = std::map<std::string, Tensor>;

  explicit Residual(Tensor x) : terms_{std::move(x)} {}
  explicit Residual(Tensors terms) : terms_(std::move(terms)) {}
  Residual(Tensors terms, Sides sides) : terms_(std::move(terms)), sides_(std::move(sides)) {}

  /// Replaces the stream and keeps the side tensors, which assigning a new Residual would drop.
  Residual& operator=(const Tensor& x) {
    terms_ = {x};
    return *this;
  }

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

  /// Adds a side tensor of any shape and dtype, or replaces the one of that name.
  void set_side(const std::string& name, Tensor tensor);

  /// Both throw if there is none of that name. take_side() also removes it, so that it travels no further.
  Tensor side(const std::string& name) const;
  Tensor take_side(const std::string& name);

  bool has_side(const std::string& name) const { return sides_.contains(name); }
  const Sides& sides() const { return sides_; }

 private:
  Tensors terms_;
  Sides sides_;
};

}  // namespace rhea
