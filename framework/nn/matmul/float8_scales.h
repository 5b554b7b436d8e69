#pragma once

#include <deque>

#include "rhea/framework/nn/matmul/matmul.h"

namespace rhea {

/// The scale of every tensor that a model quantizes to FP8, in one device table. A step uses the scales that the amax
/// of the steps before it calls for (delayed scaling), so the kernel that makes a tensor can quantize it at once.
///
/// Scales are powers of two, so they matter only at the ends of E4M3's range, and all ranks have the same ones.
class Float8Scales {
 public:
  /// Release 0.2.0 saved the rows of each part as one tensor, in the order in which the model had added them.
  enum class Part : uint8_t { kLinears, kExperts, kHead };

  /// One tensor's row of the table. Outside training it quantizes nothing.
  class Scale final : public Quantizer {
   public:
    Scale(std::string name, Part part, Weight* weight) : name_(std::move(name)), part_(part), weight_(weight) {}

    OptionalTensor range() const override;
    const Quantizer& for_width(int64_t width) const override;
    const Tensor& row() const { return row_; }

   private:
    friend class Float8Scales;

    bool needs_measure() const override { return !is_measured_ && Context::is_training; }
    void adopt_measure() const override;

    std::string name_;
    Part part_;
    Weight* weight_;
    Tensor row_;
    mutable bool is_measured_ = false;
  };

  /// While the model is built; allocate() follows. A weight has one scale, however often it is added.
  const Scale& add(std::string name, Part part, Weight* weight = nullptr);
  void allocate(at::Device device);

  /// Before a step. The first time, the ranks agree on the weights' scales and quantize the weights.
  void start_step(const Mesh& world);

  /// bool: whether this rank has seen an infinity in this step, which saturation would hide.
  Tensor overflowed() const;

  /// Sets the next step's scales, unless `skip` is set, and quantizes again the weights whose scale changes.
  void end_step(const Mesh& world, const Tensor& skip) const;

  /// Views of the table, as in Recipe.
  std::map<std::string, Tensor> state() const;
  std::map<std::string, Tensor> state_by_position() const;

 private:
  void keep_quantized_weights();
  void requantize_weights(bool only_new_units) const;

  std::deque<Scale> scales_;
  Tensor table_;
  Tensor fading_;  // What a step leaves of each row's peak.
  bool has_started_ = false;
};

}  // namespace rhea
