#pragma once

#include "rhea/optimizers/orthogonal_rule.h"

namespace rhea {

/// Muon (Jordan et al. 2024): orthogonalized momentum.
class Muon : public OrthogonalRule {
 public:
  void describe(Schema& s) override;
  MatrixPlan plan(const Parameter& parameter) const override;
  Matrices prepare(MatrixBatch& batch) const override;
  Tensor transform(Matrices x, const MatrixBatch& batch) const override;

 protected:
  /// Changes, in place, the orthogonalized rows from `first_row` on: a whole matrix by head, or one of its blocks.
  virtual void refine(const Tensor& /*u*/, int64_t /*first_row*/, const MatrixBatch& /*batch*/) const {}

  bool flatten_ = false;

 private:
  Tunable mu_{0.95F};
  bool nesterov_ = false;
  Shape split_sizes_;
};

}  // namespace rhea
