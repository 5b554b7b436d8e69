#include "rhea/optimizers/muon.h"

#include <ATen/ATen.h>

namespace rhea {

void Muon::describe(Schema& s) {
  s.field("mu", mu_, "Share of momentum kept each step").between(0, 1);
  s.field("nesterov", nesterov_, "Orthogonalize mu x momentum + gradient");
  OrthogonalRule::describe(s);
  s.field("flatten", flatten_, "Treat a tensor of three or more axes as one matrix, axis 0 by the rest");
  s.field("split_sizes", split_sizes_,
          "Rows of the blocks that are orthogonalized separately; rhea's own layers need none")
      .between(1, INT32_MAX);
  s.require(split_sizes_.size() != 1, "split_sizes", "needs at least two blocks");
  s.require((flatten_ ? 1 : 0) + (num_heads_ > 1 ? 1 : 0) + (split_sizes_.empty() ? 0 : 1) < 2,
            flatten_ ? "flatten" : "split_sizes",
            "cannot be combined with another of flatten, num_heads and split_sizes");
}

MatrixPlan Muon::plan(const Parameter& parameter) const {
  MatrixPlan plan = OrthogonalRule::plan(parameter);
  const Shape& shape = parameter.layout().global_shape();
  if (!split_sizes_.empty() && (shape.size() != 2 || c10::sum_integers(split_sizes_) != shape[0])) {
    throw InputError("split_sizes ", at::IntArrayRef(split_sizes_), " must add up to a matrix's rows, but ",
                     parameter.name, " is ", at::IntArrayRef(shape));
  }
  plan.states[0].is_only_accumulated = true;
  plan.flatten = flatten_;
  if (flatten_) plan.scale = shape_factor(shape[0], parameter.layout().global_numel() / shape[0]);
  return plan;
}

Matrices Muon::prepare(MatrixBatch& batch) const {
  const Tensor mu = batch.value(mu_);
  const Tensor one = at::ones_like(mu);
  // M <- mu M + G, and then X = mu M + G with Nesterov's look ahead, or M without it.
  return batch.accumulate_into(0, at::stack({mu, one, nesterov_ ? mu : one, nesterov_ ? one : 0 * one}));
}

Tensor Muon::transform(Matrices x, const MatrixBatch& batch) const {
  if (split_sizes_.empty()) {
    const Shape shape = x.values.sizes().vec();
    if (num_heads_ > 1) x = Matrices::whole(by_head(x.values));
    const Tensor u = orthogonalize_(std::move(x));
    refine(u, 0, batch);
    return u.view(shape);
  }
  int64_t first_row = 0;
  for (const Tensor& block : x.values.split_with_sizes(split_sizes_, 1)) {  // Each moves as a separate parameter would.
    const Tensor u =
        orthogonalize_(Matrices::whole(block)) * (shape_factor(block.size(1), block.size(2)) / batch.plan.scale);
    refine(u, first_row, batch);
    block.copy_(u);
    first_row += block.size(1);
  }
  return x.values;
}

RHEA_REGISTER_MATRIX_OPTIMIZER("muon", Muon);

}  // namespace rhea
