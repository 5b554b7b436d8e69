#pragma once

#include "rhea/framework/compile/fuser/group.h"

namespace rhea::fuser {

/// A group's domain as columns and the axes that make up its rows, with neighbours merged wherever every operand
/// allows.
struct Axes {
  explicit Axes(const Group& group);

  int64_t columns() const { return sizes[0]; }
  int64_t leading() const { return std::ssize(sizes) - 1; }

  Tensors operands;            ///< The loads in order, and then the results.
  Shape sizes;                 ///< From the last axis backwards; at least two.
  std::vector<Shape> strides;  ///< Of each operand, likewise.
};

}  // namespace rhea::fuser
