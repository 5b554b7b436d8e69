#include "rhea/optimizers/eigenbasis_rule.h"

#include <ATen/ATen.h>

#include "rhea/kernels/gemm/batched/batched_matmul.h"

namespace rhea {
namespace {

/// A side that is too long keeps the identity as its basis, and its states have one element.
bool is_rotated(const Tensor& factor_or_basis) { return factor_or_basis.size(1) > 1; }

/// The orthogonal factor Q of Y = QR, by way of Y^T Y = R^T R. That takes only batched products and solves, where
/// Householder's method takes one matrix at a time. It squares Y's condition number, so Y must be far from singular.
/// Where it is singular all the same, the result is `fallback`.
Tensor cholesky_qr(const Tensor& y, const Tensor& fallback) {
  const Tensor wide = y.to(at::kDouble);
  const auto [r, failed] = at::linalg_cholesky_ex(wide.mT().bmm(wide), /*upper=*/true);
  const Tensor q = at::linalg_solve_triangular(r, wide, /*upper=*/true, /*left=*/false).to(at::kFloat);
  return at::where(failed.view({-1, 1, 1}) == 0, q, fallback);
}

}  // namespace

void EigenbasisRule::describe(Schema& s) {
  s.field("beta1", beta1_, "Share of the mean gradient kept each step").in_half_open(0, 1);
  s.field("beta2", beta2_, "Share of the mean squared gradient kept each step").in_half_open(0, 1);
  s.field("shampoo_beta", shampoo_beta_, "Share of the factors kept each step; null means beta2").in_half_open(0, 1);
  s.field("eps", eps_, "Added to the denominator").above(0);
  s.field("precondition_frequency", frequency_, "Refresh the bases every this many updates").between(1, 10'000);
  s.choice("first_basis", starts_from_eigenvectors_, {{"identity", false}, {"eigenvectors", true}},
           "`eigenvectors` is the authors' start, whose result depends on rounding, and so on the mesh");
  s.field("max_precondition_dim", longest_side_, "A longer side of a matrix is not rotated").at_least(1);
  s.choice("precondition_dtype", dtype_, {{"auto", std::nullopt}, {"bfloat16", at::kBFloat16}, {"float32", at::kFloat}},
           "Of the exchange and each step's products; `auto` is float32 only when training is");
}

void EigenbasisRule::settle(Schema& s, StepOptions& step) const {
  s.require(!step.cautious_wd || !starts_from_eigenvectors_, "cautious_wd",
            "does not work with first_basis eigenvectors");
}

std::vector<Companion> EigenbasisRule::companions() const { return {adamw_companion()}; }

// U has entries of about 1 and, since the bases whiten the gradient, no direction that stands out. So it is like Muon's
// with `adjust_lr: rms_norm`. arXiv:2512.05620 derives a constant norm, but for a batch with fewer tokens than the
// model is wide. With more, activations grow under that rule.
std::optional<double> EigenbasisRule::direction_norm(int64_t rows, int64_t columns) const {
  return std::sqrt(std::min(rows, columns) > longest_side_ ? rows * columns : std::max(rows, columns));
}

MatrixPlan EigenbasisRule::plan(const Parameter& parameter) const {
  constexpr auto kWhole = MatrixPlan::State::Kind::kWhole;
  const Shape& shape = parameter.layout().global_shape();
  if (shape.size() < 2) throw InputError(parameter.name, " is a vector, and this rule needs matrices");
  const Shape matrix(shape.end() - 2, shape.end());
  const auto square = [&](Side side) { return Shape(2, matrix[side] > longest_side_ ? 1 : matrix[side]); };
  return {.states = {{"momentum", kWhole, matrix},
                     {"left_factor", kWhole, square(kLeft)},
                     {"right_factor", kWhole, square(kRight)},
                     {"left_basis", kWhole, square(kLeft)},
                     {"right_basis", kWhole, square(kRight)}},
          .dtype = dtype_.value_or(parameter.compute.local().scalar_type() == at::kFloat ? at::kFloat : at::kBFloat16),
          .counts_steps = true};
}

void EigenbasisRule::start_state(const MatrixBatch& batch) const {
  for (const size_t basis : {kLeftBasis, kRightBasis}) batch.state[basis].diagonal(0, 1, 2).fill_(1);
}

Matrices EigenbasisRule::prepare(MatrixBatch& batch) const {
  return {batch.gradients().to(batch.plan.dtype), batch.layout};
}

Tensor EigenbasisRule::turn(Side side, const Tensor& x, const MatrixBatch& batch, bool back) {
  const Tensor& basis = batch.state[size_t{kLeftBasis} + side];
  if (!is_rotated(basis)) return x;
  const Tensor narrow = basis.to(x.scalar_type());
  return side == kLeft ? kernels::batched_matmul(back ? narrow : narrow.mT(), x)
                       : kernels::batched_matmul(x, back ? narrow.mT() : narrow);
}

void EigenbasisRule::add_to_factor(Side side, const Tensor& x, double scale, const MatrixBatch& batch) const {
  const Tensor& factor = batch.state[size_t{kLeftFactor} + side];
  if (!is_rotated(factor)) return;
  const Tensor rows = side == kLeft ? x : x.mT();
  batch.average(factor, kernels::batched_matmul(rows, rows.mT(), {.alpha = scale, .symmetric = true}),
                batch.value(shampoo_beta()));
}

void EigenbasisRule::average(size_t state, const Tensor& value, const Tunable& beta, const Rotated& g,
                             const MatrixBatch& batch) {
  const Tensor& target = batch.state[state];
  const Tensor keep = at::where(g.counts, batch.value(beta), 1);
  batch.average(target, value, target.dim() == 2 ? keep.squeeze(2) : keep);
}

Tensor EigenbasisRule::transform(Matrices x, const MatrixBatch& batch) const {
  const Tensor t = batch.steps - (starts_from_eigenvectors_ ? 1 : 0);
  Rotated g{.gradient = x.values.contiguous(), .counts = t > 0, .t = t.clamp_min(1)};
  g.by_left = turn(kLeft, g.gradient, batch);
  g.by_both = turn(kRight, g.by_left, batch).to(at::kFloat);
  average(kMomentum, g.by_both, beta1_, g, batch);
  const Tensor rotated = (batch.state[kMomentum] / denominator(g, batch)).to(batch.plan.dtype);
  update_factors(g, batch);
  return turn(kRight, turn(kLeft, rotated, batch, /*back=*/true), batch, /*back=*/true);
}

// These rules decay the weights after the step: (1 - lr wd)(P - lr U) = P - lr (wd P + (1 - lr wd) U).
// A first gradient that does not count has U = 0, and -wd P cancels the decay too.
Tensor EigenbasisRule::finish(Tensor u, MatrixBatch& batch) const {
  u.mul_(1 - batch.lr() * batch.weight_decay());
  return starts_from_eigenvectors_ ? u - batch.weights() * (batch.weight_decay() * (batch.steps == 1)) : u;
}

bool EigenbasisRule::refreshes_after(int64_t updates) const { return (updates - 1) % frequency_ == 0; }

// One step of orthogonal iteration for each side: A <- the Q of L A.
//
// An oblong matrix's larger factor starts singular, and rounding alone would choose part of its basis. So unless the
// authors' start is wanted, a tenth of the mean eigenvalue is added to all. That changes no eigenvector, and leaves the
// basis as it is where the gradients say nothing.
void EigenbasisRule::refresh(const MatrixBatch& batch, int64_t updates) const {
  constexpr double kDamping = 0.1;
  for (const Side side : {kLeft, kRight}) {
    const Tensor& factor = batch.state[size_t{kLeftFactor} + side];
    const Tensor& basis = batch.state[size_t{kLeftBasis} + side];
    if (!is_rotated(basis)) continue;
    Tensor next;
    if (starts_from_eigenvectors_ && updates == 1) {
      next = std::get<1>(at::linalg_eigh(factor)).flip(2);  // By falling eigenvalue.
    } else if (starts_from_eigenvectors_) {
      next = std::get<0>(at::linalg_qr(sorted(side, factor.bmm(basis), batch)));
    } else {
      const Tensor mean =
          factor.diagonal(0, 1, 2).mean(1).view({-1, 1, 1}).clamp_min(std::numeric_limits<float>::min());
      const Tensor y = (factor / mean).bmm(basis).add_(basis, kDamping);
      next = cholesky_qr(y, basis);
    }
    const Tensor unturned = turn(side, batch.state[kMomentum], batch, /*back=*/true);
    basis.copy_(next);
    batch.state[kMomentum].copy_(turn(side, unturned, batch));
  }
}

/// Sorts the columns of Y = L A by their estimated eigenvalues, the diagonal of A^T L A.
Tensor EigenbasisRule::sorted(Side side, const Tensor& y, const MatrixBatch& batch) const {
  const std::optional<size_t> moving = sorted_state();
  if (!moving) return y;
  const Tensor estimates = (batch.state[size_t{kLeftBasis} + side] * y).sum(1);
  const Tensor order = std::get<1>(estimates.sort(/*stable=*/true, 1, /*descending=*/true));
  const Tensor& state = batch.state[*moving];
  state.copy_(state.gather(1 + side, order.unsqueeze(2 - side).expand_as(state)));
  return y.gather(2, order.unsqueeze(1).expand_as(y));
}

}  // namespace rhea
