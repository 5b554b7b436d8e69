#pragma once

#include "rhea/optimizers/eigenbasis_rule.h"

namespace rhea {

/// KL-Shampoo (Lin et al. 2025, arXiv:2509.03378). Each factor is the mean square of the gradient once the other side
/// is whitened, and the eigenvalues l [m] and r [n] are estimated in every step. It has no bias correction.
class KlShampoo : public EigenbasisRule {
 public:
  KlShampoo() : EigenbasisRule(0.9F, 0.98F) {}

  StepOptions defaults() const override { return {.lr = 1e-4, .weight_decay = 0.01}; }
  MatrixPlan plan(const Parameter& parameter) const override;

 protected:
  static constexpr size_t kLeftValues = kOwnStates, kRightValues = kOwnStates + 1;

  Tensor denominator(const Rotated& g, const MatrixBatch& batch) const override;
  void update_factors(const Rotated& g, const MatrixBatch& batch) const final;
};

}  // namespace rhea
