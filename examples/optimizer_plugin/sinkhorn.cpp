// A matrix rule: momentum whose rows and columns are normalised in turn, after SinkGD (Scetbon et al. 2025,
// arXiv:2502.06742).
#include "rhea/framework/rhea.h"

namespace {

using namespace rhea;

const auto normalise_rows = compile([](const Tensor& x) { return x * (x.square().mean(-1, true) + 1e-30).rsqrt(); });

class Sinkhorn final : public MatrixRule {
 public:
  void describe(Schema& s) override {
    s.field("mu", mu_, "Share of momentum kept each step").between(0, 1);
    s.field("rounds", rounds_, "How often columns and rows are normalised").at_least(1);
  }

  StepOptions defaults() const override { return {.lr = 1e-3, .weight_decay = 0.1}; }

  /// All but the blocks' matrices go to AdamW, whose options are then under optimizer.companion.
  std::vector<Companion> companions() const override { return {adamw_companion()}; }

  MatrixPlan plan(const Parameter& /*parameter*/) const override { return {.states = {{"momentum"}}}; }

  /// On this rank's parts of the matrices.
  Matrices prepare(MatrixBatch& batch) const override { return batch.accumulate(batch.state[0], {.keep = mu_}); }

  /// On whole matrices, [count, rows, columns], however they are sharded.
  Tensor transform(Matrices x, const MatrixBatch& /*batch*/) const override {
    Tensor u = x.values;
    for (int round = 0; round < rounds_; ++round) u = normalise_rows(normalise_rows(u.mT()).mT());
    return u;
  }

 private:
  float mu_ = 0.9F;
  int rounds_ = 3;
};

RHEA_REGISTER_MATRIX_OPTIMIZER("sinkhorn", Sinkhorn);

}  // namespace
