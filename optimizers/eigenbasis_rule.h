// What SOAP, KL-SOAP and KL-Shampoo share. For an m x n gradient G, they keep running factors L [m, m] and R [n, n],
// and orthogonal bases A and B that follow their eigenvectors. The step is worked out on H = A^T G B, and turned back.
//
// Only G travels to a matrix's owner, which has all the state. The momentum is kept in the bases, which saves two
// products in each step, and is turned along when they change.
#pragma once

#include "rhea/framework/optim/matrix_rule.h"

namespace rhea {

class EigenbasisRule : public MatrixRule {
 public:
  void describe(Schema& s) override;
  void settle(Schema& s, StepOptions& step) const override;
  std::vector<Companion> companions() const override;
  std::optional<double> direction_norm(int64_t rows, int64_t columns) const override;

  MatrixPlan plan(const Parameter& parameter) const override;
  void start_state(const MatrixBatch& batch) const override;
  Matrices prepare(MatrixBatch& batch) const override;
  Tensor transform(Matrices x, const MatrixBatch& batch) const final;
  Tensor finish(Tensor u, MatrixBatch& batch) const override;
  bool refreshes_after(int64_t updates) const override;
  void refresh(const MatrixBatch& batch, int64_t updates) const override;

 protected:
  EigenbasisRule(float beta1, float beta2) : beta1_{beta1}, beta2_{beta2} {}

  /// The places in the plan. A subclass adds its own from kOwnStates on.
  enum StateName : uint8_t { kMomentum, kLeftFactor, kRightFactor, kLeftBasis, kRightBasis, kOwnStates };
  enum Side : uint8_t { kLeft, kRight };

  struct Rotated {
    Tensor gradient;  ///< G, in the plan's dtype.
    Tensor by_left;   ///< A^T G, likewise.
    Tensor by_both;   ///< H, in fp32.
    Tensor counts;    ///< bool [count, 1, 1]: false for a first gradient that only sets the factors.
    Tensor t;         ///< fp32 [count, 1, 1]: the gradients that have counted, or 1 if none has.
  };

  /// What the momentum is divided by, which may update state.
  virtual Tensor denominator(const Rotated& g, const MatrixBatch& batch) const = 0;

  /// Calls add_to_factor() for both sides.
  virtual void update_factors(const Rotated& g, const MatrixBatch& batch) const = 0;

  /// If a refresh is to sort the bases by their eigenvalues: the state whose rows and columns move with them.
  virtual std::optional<size_t> sorted_state() const { return std::nullopt; }

  /// L <- X X^T * scale or R <- X^T X * scale, as a running mean.
  void add_to_factor(Side side, const Tensor& x, double scale, const MatrixBatch& batch) const;

  /// A^T X or X B; with `back`, A X or X B^T.
  static Tensor turn(Side side, const Tensor& x, const MatrixBatch& batch, bool back = false);

  /// A running mean that leaves out the gradients that do not count.
  static void average(size_t state, const Tensor& value, const Tunable& beta, const Rotated& g,
                      const MatrixBatch& batch);

  Tunable shampoo_beta() const { return shampoo_beta_.value_or(beta2_); }

  Tunable beta1_, beta2_, eps_{1e-8F};

 private:
  Tensor sorted(Side side, const Tensor& y, const MatrixBatch& batch) const;

  std::optional<Tunable> shampoo_beta_;
  int64_t frequency_ = 10, longest_side_ = 10'000;
  bool starts_from_eigenvectors_ = false;
  std::optional<at::ScalarType> dtype_;
};

}  // namespace rhea
