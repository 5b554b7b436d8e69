#pragma once

#include "rhea/framework/nn/parameter.h"

namespace rhea {

/// This rank's parts of a stack of matrices with one shape and layout. The global shape has no default, and every size
/// of a message comes from it, so ranks with short or empty parts still agree.
struct Matrices {
  /// Throws unless `parts` is [count, this rank's rows, this rank's columns] of a layout with two axes.
  Matrices(Tensor parts, Layout matrix_layout, Tensor frobenius_norms = {});

  /// Of matrices that are not cut.
  static Matrices whole(Tensor values);

  Tensor values;
  Layout layout;  ///< Of one matrix.
  Tensor norms;   ///< Of the parts, if they happen to be known.
};

/// The ranks that share the work on a stack.
struct ExchangeGroup {
  Mesh holders;   ///< Together they hold every part.
  Mesh replicas;  ///< Each has the same parts as this rank.

  /// How a stack of `count` is dealt out: a replica takes a run, and each of its holders a run of that.
  Layout ownership(int64_t count) const { return {{count}, {{0, replicas}, {0, holders}}}; }

  /// The owners are numbered replica by replica.
  int size() const { return replicas.size() * holders.size(); }
  int rank() const { return replicas.rank() * holders.size() + holders.rank(); }

  /// The length of each owner's run under ownership().
  Shape even_runs(int64_t count) const;
};

/// The megabatch exchange. Each matrix is assembled on exactly one rank of the group, `transform` runs there on all
/// that the rank owns, and every rank gets its parts of the results back. That takes two all-to-alls, and with replicas
/// an all-gather. `transform` keeps the shape and dtype, and is not called on a rank that owns nothing.
///
/// Throws before any collective starts if the matrices are cut over ranks outside `group.holders`.
/// It has three stages, so that one stack can travel while another is transformed.
class MatrixExchange {
 public:
  /// Starts to send the parts to their owners, which take `runs` of them in turn.
  MatrixExchange(Matrices parts, ExchangeGroup group, Shape runs);

  /// Waits for them, and starts to send the results back.
  void transform(const std::function<Tensor(Matrices)>& function);

  Tensor finish();

 private:
  ExchangeGroup group_;
  Shape runs_;
  Matrices parts_;
  Tensor arriving_;
  Pending pending_;
};

/// Makes every rank's copy of `stack` take each entry from the rank that owns it.
void share_from_owners(const Tensor& stack, const ExchangeGroup& group, const Shape& runs);

inline void share_from_owners(const Tensor& stack, const ExchangeGroup& group) {
  share_from_owners(stack, group, group.even_runs(stack.size(0)));
}

/// The entries of `stack` that one member takes, if all take their `runs` in turn.
Tensor run_of(const Tensor& stack, const Shape& runs, int member);

/// A parameter as a number of matrices, which its leading axes count, and the layout of one.
struct MatrixView {
  /// With `flatten`, and for a vector, it is one matrix of axis 0 by all the rest.
  MatrixView(const Parameter& parameter, bool flatten);

  Layout matrix;
  Shape leading_shape;
  std::vector<Cut> leading_cuts;
  int64_t local_count;  ///< Of the matrices in which this rank has a part, which may be empty.
};

}  // namespace rhea
