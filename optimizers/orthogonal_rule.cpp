#include "rhea/optimizers/orthogonal_rule.h"

#include <ATen/ATen.h>

#include "rhea/kernels/slices/slices.h"

namespace rhea {

void OrthogonalRule::describe(Schema& s) {
  s.choice("adjust_lr", adjust_lr_,
           {{"spectral_norm", Adjust::kSpectralNorm}, {"rms_norm", Adjust::kRmsNorm}, {"none", Adjust::kNone}},
           "Factor on an m x n matrix's step: sqrt(m / n), 0.2 sqrt(max(m, n)) or 1");
  s.field("num_heads", num_heads_, "Treat a matrix as this many matrices of consecutive rows").at_least(1);
  orthogonalize_.describe(s);
}

std::vector<Companion> OrthogonalRule::companions() const { return {adamw_companion()}; }

MatrixPlan OrthogonalRule::plan(const Parameter& parameter) const {
  const Shape& shape = parameter.layout().global_shape();
  const int64_t heads = num_heads_.value_or(1);
  if (shape.size() < 2) throw InputError(parameter.name, " is a vector, and this rule needs matrices");
  if (heads > 1 && (shape.size() != 2 || shape[0] % heads != 0)) {
    throw InputError("num_heads ", heads, " needs a matrix whose rows it divides, but ", parameter.name, " is ",
                     at::IntArrayRef(shape));
  }
  return {.states = {{"momentum"}},
          .dtype = orthogonalize_.working_dtype(parameter.compute.local().scalar_type()),
          .scale = shape_factor(shape[shape.size() - 2] / heads, shape.back()),
          .runs_without_data = true};
}

double OrthogonalRule::shape_factor(int64_t rows, int64_t columns) const {
  if (adjust_lr_ == Adjust::kSpectralNorm) return std::sqrt(static_cast<double>(rows) / static_cast<double>(columns));
  return adjust_lr_ == Adjust::kRmsNorm ? 0.2 * std::sqrt(std::max(rows, columns)) : 1;
}

Tensor OrthogonalRule::by_head(const Tensor& stack) const {
  const int64_t heads = num_heads_.value_or(1);
  return stack.unflatten(1, {heads, stack.size(1) / heads}).flatten(0, 1);
}

void normalise_rows(const Tensor& u, Tensor& variance, const Tensor& beta) {
  constexpr double kEps = 1e-8;
  const Tensor squares = kernels::slice_sums(u, 1, 2);
  variance = at::lerp(squares / u.size(2), variance, beta);
  const Tensor factors = (variance.sqrt() + kEps).reciprocal();
  const Tensor normalised_norm = (squares * factors * factors).sum(1, true).sqrt().clamp_min(kEps);
  kernels::scale_rows_into(u, u, factors * (squares.sum(1, true).sqrt() / normalised_norm));
}

}  // namespace rhea
