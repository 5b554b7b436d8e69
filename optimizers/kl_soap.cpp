// KL-SOAP (Lin et al. 2025, arXiv:2509.03378): Adam, without bias correction, in KL-Shampoo's bases.
#include <ATen/ATen.h>

#include "rhea/optimizers/kl_shampoo.h"

namespace rhea {
namespace {

class KlSoap final : public KlShampoo {
 public:
  MatrixPlan plan(const Parameter& parameter) const override {
    MatrixPlan plan = KlShampoo::plan(parameter);
    plan.states.push_back({"mean_square", MatrixPlan::State::Kind::kWhole, plan.states[kMomentum].shape});
    return plan;
  }

 private:
  static constexpr size_t kMeanSquare = kRightValues + 1;

  Tensor denominator(const Rotated& g, const MatrixBatch& batch) const override {
    average(kMeanSquare, g.by_both.square(), beta2_, g, batch);
    return batch.state[kMeanSquare].sqrt().add_(batch.value(eps_));
  }
};

RHEA_REGISTER_MATRIX_OPTIMIZER("kl_soap", KlSoap);

}  // namespace
}  // namespace rhea
