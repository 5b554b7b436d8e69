#pragma once

#include <span>

#include "rhea/kernels/multi_tensor/launch.h"
#include "rhea/kernels/multi_tensor/weight_step.h"

namespace rhea::kernels {

/// M <- keep * M + add * G, and then X = of_momentum * M + of_gradient * G.
struct Momentum {
  float keep, add = 1, of_momentum = 1, of_gradient = 0;
};

struct MomentumSlot {
  const void* grad;
  Stored momentum;
  void* out;
  int64_t size;

  bool is_aligned() const { return momentum.is_aligned() && are_aligned(grad, out); }
};

struct MarkedSlot {
  Stored momentum;
  const void* marks;
  int64_t size;

  bool is_aligned() const { return momentum.is_aligned() && are_aligned(marks); }
};

struct DirectionSlot {
  UpdateTarget target;
  const void* direction;
  int64_t size;

  bool is_aligned() const { return target.is_aligned() && are_aligned(direction); }
};

/// Writes each chunk's sum of squares of X to `partials`, as launch_squares would. `varying` is on the device, and
/// takes the place of `momentum` unless it is null.
void launch_momentum(std::span<const MomentumSlot> slots, Momentum momentum, const Momentum* varying,
                     const UpdateControl* control, bool bf16_grads, Dtype dtype, float* partials, Stream stream);

void launch_decay_marked(std::span<const MarkedSlot> slots, Dtype dtype, const float* factor,
                         const UpdateControl* control, Stream stream);

void launch_apply_directions(std::span<const DirectionSlot> slots, Dtype dtype, float scale, const UpdateArgs& args,
                             Stream stream);

}  // namespace rhea::kernels
