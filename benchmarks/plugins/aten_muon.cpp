// The ATen calls of examples/python/my_muon.py, as a C++ plugin.
#include "rhea/framework/rhea.h"

namespace {

using namespace rhea;

class AtenMuon final : public MatrixRule {
 public:
  void describe(Schema& s) override { s.field("mu", mu_, "Share of momentum kept each step"); }
  StepOptions defaults() const override { return {.lr = 0.01, .weight_decay = 0.01}; }

  std::vector<Companion> companions() const override { return {adamw_companion()}; }

  MatrixPlan plan(const Parameter& /*parameter*/) const override {
    MatrixPlan plan{.dtype = at::kFloat, .counts_steps = true};
    plan.states.push_back({"momentum"});
    return plan;
  }

  Matrices prepare(MatrixBatch& batch) const override {
    const Tensor momentum = mu_ * batch.state[0] + batch.gradients();
    batch.commit(batch.state[0], momentum);
    return {momentum, batch.layout};
  }

  Tensor transform(Matrices matrices, const MatrixBatch& /*batch*/) const override {
    Tensor x = matrices.values / (at::linalg_vector_norm(matrices.values, 2, {1, 2}, /*keepdim=*/true) + 1e-7);
    for (int i = 0; i < 5; ++i) {
      const Tensor gram = x.matmul(x.mT());
      x = 3.4445 * x + (-4.7750 * gram + (2.0315 * gram).matmul(gram)).matmul(x);
    }
    return x;
  }

 private:
  double mu_ = 0.95;
};

}  // namespace

RHEA_REGISTER_MATRIX_OPTIMIZER("aten_muon", AtenMuon);
