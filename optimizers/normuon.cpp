// NorMuon (Li et al. 2025, arXiv:2510.05491): Muon whose rows are normalised by their own running scale.
#include "rhea/optimizers/muon.h"

namespace rhea {
namespace {

class NorMuon final : public Muon {
 public:
  void describe(Schema& s) override {
    Muon::describe(s);
    s.field("muon_beta2", beta2_, "Share of each row's mean square kept each step").in_half_open(0, 1);
    s.require(!flatten_, "flatten", "is defined only for muon");
  }

  MatrixPlan plan(const Parameter& parameter) const override {
    MatrixPlan plan = Muon::plan(parameter);
    plan.states.push_back({"row_variance", MatrixPlan::State::Kind::kPerRow});
    return plan;
  }

 private:
  void refine(const Tensor& u, int64_t first_row, const MatrixBatch& batch) const override {
    const Tensor state = by_head(batch.state[1]).narrow(1, first_row, u.size(1));
    Tensor variance = state;
    normalise_rows(u, variance, batch.value(beta2_));
    batch.commit(state, variance);
  }

  Tunable beta2_{0.95F};
};

RHEA_REGISTER_MATRIX_OPTIMIZER("normuon", NorMuon);

}  // namespace
}  // namespace rhea
