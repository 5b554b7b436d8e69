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

constexpr int kPack = 8;        ///< Elements of one vector access.
constexpr int kPerThread = 16;  ///< Elements of a row that a thread takes.
constexpr int kMostThreads = 512;
constexpr int64_t kLongestAxis = 1 << 30;  ///< For the rows and for the columns, which kernels count in 32 bits.

/// Two CUDA kernels for the group. `fast` holds a row in registers and needs aligned, dense rows; `general` takes any.
/// Sizes, strides and scalars are arguments: the struct Args in prelude.h.
std::string kernel_source(const Group& group, const Axes& axes);

/// With the prelude.
std::string whole_source(const std::string& kernels);

}  // namespace rhea::fuser
