#pragma once

#include <map>

#include "rhea/framework/distributed/mesh.h"

namespace rhea {

class Weight;

/// The range of every tensor that a model quantizes, in one device table. A step uses the units that the steps before
/// it call for (delayed scaling), so the kernel that makes a tensor can quantize it at once.
///
/// Units are powers of two, so they matter only at the ends of E4M3's range, and all ranks have the same ones.
class Float8Scales {
 public:
  using Slot = int64_t;

  /// A checkpoint keeps each part's ranges as a tensor of its own, so a run may go on with more parts in FP8, or fewer.
  enum class Part : uint8_t { kLinears, kExperts, kHead };

  /// While the model is built; allocate() follows. A weight has one slot, however often it is added.
  Slot add(Part part = Part::kLinears, Weight* weight = nullptr);
  void allocate(at::Device device);

  /// Gives each weight the memory for its E4M3 copy, which the optimizer's pass then writes. start() calls it.
  void keep_codes();

  /// Before a step. The first time, the ranks agree on the weights' units and quantize the weights.
  void start(const Mesh& world);

  Tensor range(Slot slot) const { return table_[entries_[slot].row]; }

  /// Returns quantize(range). The first time, it runs twice: a new run has no earlier step, so it measures first.
  template <class Quantize>
  auto with_range(Slot slot, const Quantize& quantize) {
    if (!entries_[slot].is_measured) {
      quantize(range(slot));
      adopt_first_measure(slot);
    }
    return quantize(range(slot));
  }

  /// bool: whether this rank has seen an infinity in this step, which saturation would hide.
  Tensor overflowed() const;

  /// Sets the next step's units, unless `skip` is set, and rewrites the codes of the weights whose unit changes.
  void end_step(const Mesh& world, const Tensor& skip) const;

  const Tensor& table() const { return table_; }

  /// What checkpoints keep: views of the table.
  std::map<std::string, Tensor> state() const;

 private:
  struct Entry {
    Part part;
    Weight* weight;
    int64_t row = 0;
    bool is_measured = false;
  };

  void adopt_first_measure(Slot slot);
  void requantize_weights(bool only_new_units) const;

  std::vector<Entry> entries_;
  Tensor table_;
  Tensor fading_;  // What a step leaves of each row's peak.
  bool has_started_ = false;
};

}  // namespace rhea
