// The passes at either end of a matrix rule. They join each matrix's own tensors to a contiguous stack
// [count, rows, columns]. `control` is an UpdateControl, as a tensor of floats.
#pragma once

#include "rhea/kernels/compact/compact.h"
#include "rhea/kernels/matrix_step/launch.h"

namespace rhea::kernels {

struct MomentumResult {
  Tensor x;      ///< A stack in the requested dtype.
  Tensor norms;  ///< What frobenius_norms(x) would return, bit for bit.
};

/// Unscales and clips the gradients, updates the stack `momentum`, and casts X and takes its norms, in one pass.
/// On a skipped step the momentum stays, and X is zero. `varying` is a Momentum as four floats on the device, which
/// takes the place of `weights`.
MomentumResult accumulate_momentum(const Tensors& grads, const CompactTensor& momentum, const Momentum& weights,
                                   const Tensor& control, at::ScalarType dtype, const OptionalTensor& varying = {});

/// Multiplies `momentum` by `factor`, one fp32 element, wherever the stack `marks` is not +0. A skipped step does not.
void decay_marked_(const CompactTensor& momentum, const Tensor& marks, const Tensor& factor, const Tensor& control);

/// fp32 [count]. A matrix's norm does not depend on what else is in the stack.
Tensor frobenius_norms(const Tensor& stack);

/// Steps each target along scale * directions[i].
void apply_directions(std::span<const UpdateTarget> targets, const Tensor& directions, float scale,
                      const UpdateArgs& args);

}  // namespace rhea::kernels
