#include "rhea/optimizers/kl_shampoo.h"

#include <ATen/ATen.h>

namespace rhea {

MatrixPlan KlShampoo::plan(const Parameter& parameter) const {
  constexpr auto kWhole = MatrixPlan::State::Kind::kWhole;
  constexpr float kFirstValue = 0.1F;
  MatrixPlan plan = EigenbasisRule::plan(parameter);
  const Shape matrix = plan.states[kMomentum].shape;
  plan.states.push_back({"left_eigenvalues", kWhole, {matrix[kLeft]}, kFirstValue});
  plan.states.push_back({"right_eigenvalues", kWhole, {matrix[kRight]}, kFirstValue});
  return plan;
}

Tensor KlShampoo::denominator(const Rotated& /*g*/, const MatrixBatch& batch) const {
  return at::addcmul(batch.value(eps_), batch.state[kLeftValues].sqrt().unsqueeze(2),
                     batch.state[kRightValues].sqrt().unsqueeze(1));
}

// All from the old l and r, as running means:
//   L <- G B diag(1 / r) B^T G^T / n      l_i <- mean over j of H_ij^2 / r_j
//   R <- G^T A diag(1 / l) A^T G / m      r_j <- mean over i of H_ij^2 / l_i
void KlShampoo::update_factors(const Rotated& g, const MatrixBatch& batch) const {
  const Tensor l = at::where(g.counts, batch.state[kLeftValues].unsqueeze(2), 1);
  const Tensor r = at::where(g.counts, batch.state[kRightValues].unsqueeze(1), 1);
  const at::ScalarType dtype = batch.plan.dtype;
  const auto m = static_cast<double>(l.size(1));
  const auto n = static_cast<double>(r.size(2));
  add_to_factor(kLeft, turn(kRight, g.gradient, batch) * r.rsqrt().to(dtype), 1 / n, batch);
  add_to_factor(kRight, g.by_left * l.rsqrt().to(dtype), 1 / m, batch);

  const Tensor squares = g.by_both.square();
  average(kLeftValues, squares.bmm(r.reciprocal().mT()).squeeze(2) / n, shampoo_beta(), g, batch);
  average(kRightValues, l.reciprocal().mT().bmm(squares).squeeze(1) / m, shampoo_beta(), g, batch);
  const auto least = [](double side) { return std::pow(std::clamp(side, 10.0, 4000.0), -2); };
  batch.state[kLeftValues].clamp_min_(least(m));
  batch.state[kRightValues].clamp_min_(least(n));
}

RHEA_REGISTER_MATRIX_OPTIMIZER("kl_shampoo", KlShampoo);

}  // namespace rhea
