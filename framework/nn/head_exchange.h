#pragma once

#include "rhea/framework/distributed/mesh.h"

namespace rhea {

/// Context parallelism for a layer that must walk along whole sequences, and whose heads do not mix. The ranks trade
/// their own_tokens() of all heads for all tokens of some heads, in one all-to-all (as in Ulysses, arXiv:2309.14509).
/// The heads need not divide evenly, and a rank may get none.
///
/// A tensor's channels are several parts side by side, such as q, k and v, and each part has all heads. `widths` are
/// one head's channels in each part. On one rank, every function returns its argument. None records a gradient.
class HeadExchange {
 public:
  HeadExchange(Mesh cp, int64_t heads);

  bool is_alone() const { return cp_.size() == 1; }
  int64_t own_heads() const { return counts_[cp_.rank()]; }

  /// From [batch, local length, all heads' channels] to [batch, length, this rank's heads' channels], and back. Each is
  /// the other's derivative.
  Tensor gather(const Tensor& x, const Shape& widths) const;
  Tensor scatter(const Tensor& x, const Shape& widths) const;

  /// The same for a weight with a row for each channel. The way back fills the other ranks' rows with zeros.
  Tensor own_rows(const Tensor& weight, const Shape& widths) const;
  Tensor among_all_rows(const Tensor& rows, const Shape& widths) const;

 private:
  Tensors views_of_own_rows(const Tensor& weight, const Shape& widths) const;

  Mesh cp_;
  int64_t heads_, first_ = 0;
  Shape counts_;  // Of each rank's heads.
};

}  // namespace rhea
