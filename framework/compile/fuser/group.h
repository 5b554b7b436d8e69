#pragma once

#include "rhea/framework/base/file.h"
#include "rhea/framework/compile/fuser/expression.h"

namespace rhea::fuser {

/// What one kernel computes.
struct Group {
  struct Result {
    Expr value;

    /// Has the domain's shape, or that with a last axis of 1. With `sums_rows` it has only the last axis.
    Tensor target;
    bool sums_rows = false;
  };

  Shape domain;
  std::vector<Result> results;
  std::string dump_dir;

  Exprs values() const;
  bool reduces() const;
  bool sums_rows() const;

  /// Outside autograd: as one kernel on a GPU, and op by op in the same types on the CPU.
  void run() const;

  /// Runs, and returns the targets with a derivative that is again one group. It recomputes from the loads.
  /// Either all values need a gradient, or none.
  Tensors run_differentiably() const;
};

// What compile.dump_dir gets.

/// A file name that follows from the text.
std::string digest(std::string_view text);

/// If the group has a dump folder: <digest>.cu, and its nodes as <digest>.group.
void dump_group(const Group& group);

}  // namespace rhea::fuser
