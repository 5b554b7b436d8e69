#pragma once

#include "rhea/framework/nn/parameter.h"
#include "rhea/framework/optim/matrices.h"
#include "rhea/framework/optim/rule.h"
#include "rhea/kernels/matrix_step/launch.h"

namespace rhea {

using kernels::Momentum;

/// What a rule makes of a parameter. Parameters with the same role, shape and layout must get the same plan.
struct MatrixPlan {
  /// How much of a matrix `transform` must see at once. Parts that suffice are not exchanged.
  enum class Reach : uint8_t { kElement, kRow, kMatrix };

  /// fp32 as the rule sees it, starting at zero.
  struct State {
    enum class Kind : uint8_t {
      kPerWeight,    ///< [count, local rows, local columns], for `prepare` and `finish`.
      kPerLocalRow,  ///< [count, local rows], likewise. The columns must not be cut.
      kPerRow,       ///< [count, all rows], for `transform`. The owner's values reach all ranks.
    };
    std::string name;
    Kind kind = Kind::kPerWeight;
  };

  std::vector<State> states;
  at::ScalarType dtype = at::kFloat;  ///< Of the matrices that `prepare` returns.
  double scale = 1;                   ///< Multiplies the direction, and not the decay.
  Reach reach = Reach::kMatrix;

  /// One matrix of axis 0 by all the rest, as a vector always is. Otherwise leading axes count separate matrices.
  bool flatten = false;
};

/// Matrices of one shape that are updated together.
struct MatrixBatch {
  const Parameter& example;  ///< One of their parameters.
  const MatrixPlan& plan;
  const Layout& layout;  ///< Of one matrix.
  Tensors grads;         ///< Scaled and unclipped: read them through gradients() or accumulate().
  Tensor control;        ///< A kernels::UpdateControl on the device, as floats.
  Tensors state;         ///< In the plan's order. In `transform`, only the entries of the matrices at hand.
  Tensor note;           ///< The rule's own, from `prepare` to `finish`.

  /// The unscaled and clipped gradients' parts, as a new fp32 stack.
  Tensor gradients() const;

  /// Updates a momentum state from the gradients, and returns X in the plan's dtype, in one pass.
  Matrices accumulate(const Tensor& momentum, const Momentum& weights) const;

  /// Sets a state, unless the step is skipped.
  void commit(const Tensor& target, const Tensor& value) const;

  /// bool, one element: whether the step is skipped.
  Tensor skipped() const;
};

/// A rule that needs whole matrices. It has three stages, and the framework does the exchange between them. A rule that
/// uses only its stage's inputs gives the one-process result on every mesh. No stage may wait for the device.
class MatrixRule : public Rule {
 public:
  /// Throws InputError for a parameter that the rule cannot take.
  virtual MatrixPlan plan(const Parameter& parameter) const = 0;

  /// On this rank's parts: from the gradients to what is to be transformed.
  virtual Matrices prepare(MatrixBatch& batch) const = 0;

  /// On whole matrices, which it may overwrite: returns a tensor of their shape and dtype.
  virtual Tensor transform(Matrices x, const MatrixBatch& batch) const = 0;

  /// On this rank's parts of the results: returns its parts of the direction.
  virtual Tensor finish(Tensor u, MatrixBatch& /*batch*/) const { return u; }
};

}  // namespace rhea

#define RHEA_REGISTER_MATRIX_OPTIMIZER(name, Type) RHEA_REGISTER(::rhea::optimizer_registry(), name, Type)
