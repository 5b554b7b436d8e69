#pragma once

#include "rhea/optimizers/orthogonal_rule.h"

namespace rhea {

/// Dion2 (microsoft/dion): orthogonalizes only the largest rows or columns of the momentum, and decays only those.
class Dion2 : public OrthogonalRule {
 public:
  void describe(Schema& s) override;
  void settle(Schema& s, StepOptions& step) const override;
  MatrixPlan plan(const Parameter& parameter) const override;
  Matrices prepare(MatrixBatch& batch) const override;
  Tensor transform(Matrices x, const MatrixBatch& batch) const override;
  Tensor finish(Tensor u, MatrixBatch& batch) const override;

 protected:
  virtual std::string_view decay_key() const { return "ef_decay"; }
  virtual bool selects_only_rows() const { return false; }

  /// Changes, in place, the orthogonalized slices `u`, which `index` selected.
  virtual void refine(const Tensor& /*u*/, const Tensor& /*index*/, const MatrixBatch& /*batch*/) const {}

  /// Whether each rank selects among its own slices of this parameter.
  bool selects_locally(const Parameter& parameter) const;

 private:
  int64_t selected_count(int64_t slices) const;

  double fraction_ = 0.25;
  Tunable decay_{0.95F};
  bool local_scope_ = false;
};

}  // namespace rhea
