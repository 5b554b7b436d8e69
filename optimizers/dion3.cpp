// Dion3, also called NorDion2 (microsoft/dion): Dion2 on rows, with NorMuon's normalisation of the selected ones.
#include <ATen/ATen.h>

#include "rhea/optimizers/dion2.h"

namespace rhea {
namespace {

class Dion3 final : public Dion2 {
 public:
  void describe(Schema& s) override {
    Dion2::describe(s);
    s.field("muon_beta2", beta2_, "Share of a selected row's mean square kept each step").in_half_open(0, 1);
  }

  MatrixPlan plan(const Parameter& parameter) const override {
    using Kind = MatrixPlan::State::Kind;
    MatrixPlan plan = Dion2::plan(parameter);
    plan.states.push_back({"row_variance", selects_locally(parameter) ? Kind::kPerLocalRow : Kind::kPerRow});
    return plan;
  }

 private:
  std::string_view decay_key() const override { return "mu"; }
  bool selects_only_rows() const override { return true; }

  void refine(const Tensor& u, const Tensor& index, const MatrixBatch& batch) const override {
    const Tensor state = by_head(batch.state[1]);
    const Tensor padded = at::constant_pad_nd(state, {1, 0});  // An entry for the index -1.
    Tensor variance = padded.gather(1, index + 1);
    normalise_rows(u, variance, batch.value(beta2_));
    batch.commit(state, padded.scatter_(1, index + 1, variance).slice(1, 1));
  }

  Tunable beta2_{0.95F};
};

RHEA_REGISTER_MATRIX_OPTIMIZER("dion3", Dion3);

}  // namespace
}  // namespace rhea
