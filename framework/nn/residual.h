#pragma once

#include <map>
#include <string>

#include "rhea/framework/base/text.h"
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

// What crosses the edge of a block or a stage, as a flat map: the residual stream under the empty name, and each side
// tensor under its own. Gradients travel the other way under the same names.

using Boundary = std::map<std::string, Tensor>;

inline const std::string kStream;

/// Completes the stream's pending addition.
Boundary boundary_of(Residual x);
Residual residual_of(Boundary boundary);

/// The stream, and the side tensors that need a gradient.
Strings differentiable_names(const Boundary& boundary);

/// In the order of `names`; undefined where the boundary has none.
Tensors tensors_of(const Boundary& boundary, const Strings& names);

/// `boundary`, with each defined one of `tensors` under its name.
Boundary with_tensors(Boundary boundary, const Strings& names, const Tensors& tensors);

/// The same values without their history. Those that needed a gradient become leaves that do.
Boundary detached(Boundary boundary);

/// The stream's terms, and then the side tensors.
Tensors all_tensors(const Residual& x);

}  // namespace rhea
