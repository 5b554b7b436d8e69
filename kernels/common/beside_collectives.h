#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

/// While it lives, this thread's kernels expect collectives to hold some of the GPU's multiprocessors at any time.
/// A kernel that gives each multiprocessor a fixed share of its work would then wait for the ones that start late.
class BesideCollectives {
 public:
  explicit BesideCollectives(bool is_so);
  ~BesideCollectives();
  BesideCollectives(const BesideCollectives&) = delete;
  BesideCollectives& operator=(const BesideCollectives&) = delete;

  static bool is_on();

 private:
  bool before_;
};

/// Beside collectives: an int32 zero on the tensor's device, from which a product deals out its tiles. Else undefined.
Tensor tile_counter(const Tensor& operand);

}  // namespace rhea::kernels
