// SOAP (Vyas et al. 2024, arXiv:2409.11321): Adam in the eigenbases of Shampoo's factors, L = mean G G^T and
// R = mean G^T G.
#include <ATen/ATen.h>

#include "rhea/optimizers/eigenbasis_rule.h"

namespace rhea {
namespace {

class Soap final : public EigenbasisRule {
 public:
  Soap() : EigenbasisRule(0.95F, 0.95F) {}

  StepOptions defaults() const override { return {.lr = 3e-3, .weight_decay = 0.01}; }

  MatrixPlan plan(const Parameter& parameter) const override {
    MatrixPlan plan = EigenbasisRule::plan(parameter);
    plan.states.push_back({"mean_square", MatrixPlan::State::Kind::kWhole, plan.states[kMomentum].shape});
    return plan;
  }

 private:
  static constexpr size_t kMeanSquare = kOwnStates;

  // As in the authors' code, eps meets the root before its bias correction.
  Tensor denominator(const Rotated& g, const MatrixBatch& batch) const override {
    average(kMeanSquare, g.by_both.square(), beta2_, g, batch);
    const Tensor correction = (1 - batch.value(beta1_).pow(g.t)) / (1 - batch.value(beta2_).pow(g.t)).sqrt();
    return batch.state[kMeanSquare].sqrt().add_(batch.value(eps_)).mul_(correction);
  }

  void update_factors(const Rotated& g, const MatrixBatch& batch) const override {
    for (const Side side : {kLeft, kRight}) add_to_factor(side, g.gradient, 1, batch);
  }

  std::optional<size_t> sorted_state() const override { return kMeanSquare; }
};

RHEA_REGISTER_MATRIX_OPTIMIZER("soap", Soap);

}  // namespace
}  // namespace rhea
