// What Muon, NorMuon, Dion2 and Dion3 share.
#pragma once

#include "rhea/framework/optim/matrix_rule.h"
#include "rhea/framework/optim/orthogonalizer.h"

namespace rhea {

class OrthogonalRule : public MatrixRule {
 public:
  void describe(Schema& s) override;
  std::vector<Companion> companions() const override;

  /// One state, the momentum.
  MatrixPlan plan(const Parameter& parameter) const override;

  std::optional<double> direction_norm(int64_t rows, int64_t columns) const override {
    return shape_factor(rows / num_heads_.value_or(1), columns);
  }

 protected:
  enum class Adjust : uint8_t { kSpectralNorm, kRmsNorm, kNone };

  /// The learning rate's factor for a whole matrix of this shape.
  double shape_factor(int64_t rows, int64_t columns) const;

  /// Regroups a stack of matrices, or of their per-row values, so that each head is a matrix of its own.
  Tensor by_head(const Tensor& stack) const;

  Orthogonalizer orthogonalize_;
  Adjust adjust_lr_ = Adjust::kSpectralNorm;
  std::optional<int64_t> num_heads_;
};

/// NorMuon's step: updates `variance` ([count, rows]) with the rows' mean squares, divides each row of `u` by its
/// root, and restores each matrix's norm.
void normalise_rows(const Tensor& u, Tensor& variance, const Tensor& beta);

}  // namespace rhea
