#include "rhea/optimizers/dion2.h"

#include <ATen/ATen.h>

#include <set>

#include "rhea/kernels/matrix_step/matrix_step.h"
#include "rhea/kernels/slices/slices.h"

namespace rhea {
namespace {

using kernels::take_slices;

/// [count, wanted]: the slices with the largest L1 norms, in their own order, and then -1 if there are too few.
Tensor largest_slices(const Tensor& x, int64_t axis, int64_t wanted) {
  const int64_t found = std::min(wanted, x.size(axis));
  const Tensor index = std::get<1>(kernels::slice_sums(x, axis, 1).topk(found, 1, /*largest=*/true, /*sorted=*/false));
  return at::constant_pad_nd(std::get<0>(index.sort(1)), {0, wanted - found}, -1);
}

/// Puts the selected slices back among `slices`. The others are +0, which the selected never are.
Tensor put_back(const Tensor& u, int64_t axis, const Tensor& index, int64_t slices) {
  const Tensor places = at::arange(index.size(1), index.options()).expand_as(index);
  const Tensor inverse = index.new_full({index.size(0), slices + 1}, -1).scatter_(1, index + 1, places);
  return take_slices(u, axis, inverse.slice(1, 1).contiguous());
}

/// The axes, of a stack of these matrices, that are cut.
std::set<int64_t> cut_axes(const Layout& layout) {
  std::set<int64_t> axes;
  for (const Cut& cut : layout.cuts()) {
    const int64_t axis = cut.axis + 3 - std::ssize(layout.global_shape());
    if (cut.mesh.size() > 1 && axis > 0) axes.insert(axis);
  }
  return axes;
}

}  // namespace

void Dion2::describe(Schema& s) {
  s.field("fraction", fraction_, "Share of a matrix's slices that a step moves").above(0).at_most(1);
  s.field(decay_key(), decay_, "Share of momentum that the selected slices keep").between(0, 1);
  s.choice("selection_scope", local_scope_, {{"global", false}, {"local", true}},
           "`local` selects on each rank and sends only the selection; its result depends on the mesh");
  OrthogonalRule::describe(s);
}

void Dion2::settle(Schema& s, StepOptions& step) const {
  s.require(!step.cautious_wd, "cautious_wd", "is not defined for Dion");
}

bool Dion2::selects_locally(const Parameter& parameter) const {
  return local_scope_ && !cut_axes(parameter.layout()).empty();
}

MatrixPlan Dion2::plan(const Parameter& parameter) const {
  const std::set<int64_t> axes = cut_axes(parameter.layout());
  if (selects_locally(parameter) && (axes.size() > 1 || num_heads_ > 1 || (selects_only_rows() && axes.contains(2)))) {
    throw InputError("selection_scope local cannot select in ", parameter.name, ", which is cut ",
                     num_heads_ > 1    ? "and has heads"
                     : axes.size() > 1 ? "along both axes"
                                       : "along its columns",
                     ". Use global.");
  }
  MatrixPlan plan = OrthogonalRule::plan(parameter);
  plan.states[0].is_only_accumulated = true;
  return plan;
}

int64_t Dion2::selected_count(int64_t slices) const {
  return std::max<int64_t>(1, std::llround(std::ceil(fraction_ * static_cast<double>(slices))));
}

Matrices Dion2::prepare(MatrixBatch& batch) const {
  Matrices x = batch.accumulate_into(0, at::constant_pad_nd(batch.control.new_ones({3}), {0, 1}));  // X = M += G.
  if (!selects_locally(batch.example)) return x;
  const int64_t axis = *cut_axes(x.layout).begin();
  const int64_t wanted = selected_count(x.layout.box_of(0).sizes[axis - 1]);
  Shape shape = x.layout.global_shape();
  shape[axis - 1] = wanted * x.layout.shards();
  batch.note = largest_slices(x.values, axis, wanted);
  return {take_slices(x.values, axis, batch.note), Layout(shape, x.layout.cuts())};
}

Tensor Dion2::transform(Matrices x, const MatrixBatch& batch) const {
  if (selects_locally(batch.example)) return orthogonalize_(std::move(x));
  const Tensor heads = by_head(x.values);
  const int64_t axis = selects_only_rows() || heads.size(1) <= heads.size(2) ? 1 : 2;
  const Tensor index = largest_slices(heads, axis, selected_count(heads.size(axis)));
  const Tensor u = orthogonalize_(Matrices::whole(take_slices(heads, axis, index)));
  refine(u, index, batch);
  return put_back(u, axis, index, heads.size(axis)).view_as(x.values);
}

Tensor Dion2::finish(Tensor u, MatrixBatch& batch) const {
  if (selects_locally(batch.example)) {
    const int64_t axis = *cut_axes(batch.layout).begin();
    refine(u, batch.note, batch);
    u = put_back(u, axis, batch.note, batch.stored[0].data.size(axis));
  }
  kernels::decay_marked_(batch.stored[0], u, batch.value(decay_), batch.control);
  return u;
}

RHEA_REGISTER_MATRIX_OPTIMIZER("dion2", Dion2);

}  // namespace rhea
