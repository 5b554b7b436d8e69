#pragma once

#include "rhea/framework/nn/parameter.h"

namespace rhea {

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
