#pragma once

#include "rhea/framework/distributed/mesh.h"

namespace rhea {

/// The range of every tensor that a model quantizes, in one device table. A step uses the units that the steps before
/// it call for (delayed scaling), so the kernel that makes a tensor can quantize it at once.
///
/// Units are powers of two, so they matter only at the ends of E4M3's range, and all ranks have the same ones.
class Float8Scales {
 public:
  using Slot = int64_t;

  /// While the model is built; allocate() follows.
  Slot add() { return slots_++; }
  void allocate(at::Device device);

  Tensor range(Slot slot) const { return table_[slot]; }

  /// Returns quantize(range). The first time, it runs twice: a new run has no earlier step, so it measures first.
  template <class Quantize>
  auto with_range(Slot slot, const Quantize& quantize) {
    if (!measured_[slot]) {
      quantize(range(slot));
      adopt_first_measure(slot);
    }
    return quantize(range(slot));
  }

  /// bool: whether this rank has seen an infinity in this step, which saturation would hide.
  Tensor overflowed() const;

  /// Sets the next step's units, unless `skip` is set.
  void end_step(const Mesh& world, const Tensor& skip) const;

  /// What checkpoints keep.
  const Tensor& table() const { return table_; }

 private:
  void adopt_first_measure(Slot slot);

  int64_t slots_ = 0;
  Tensor table_;
  std::vector<bool> measured_;
};

}  // namespace rhea
