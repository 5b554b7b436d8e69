#include "rhea/framework/optim/matrices.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

bool contains(const Mesh& outer, const Mesh& inner) {
  for (int member = 0; member < inner.size(); ++member) {
    const int rank = inner.world_rank_of(member);
    if (outer.world_rank_of(outer.rank_of(rank)) != rank) return false;
  }
  return true;
}

Box at_origin(const Box& box) { return {{0, 0}, box.sizes}; }

/// Who sends what, all of it derived from global sizes.
class Routes {
 public:
  Routes(const Layout& layout, const Mesh& holders, Shape owned_by_each)
      : layout_(layout),
        holders_(holders),
        piece_(layout.box_of(0).sizes),  // Rank 0's part is the largest.
        owned_by_each_(std::move(owned_by_each)),
        owned_(owned_by_each_[holders.rank()]) {}

  Pending send_to_owners(Tensor& pieces, Tensor parts) const {
    if (parts.sizes().slice(1) != piece_)
      parts = at::constant_pad_nd(parts, {0, piece_[1] - parts.size(2), 0, piece_[0] - parts.size(1)});
    return holders_.start_all_to_all(pieces, parts, Shape(holders_.size(), owned_), owned_by_each_);
  }

  Tensor assemble(const Tensor& pieces) const {
    Tensor wholes = pieces.new_empty({owned_, layout_.global_shape()[0], layout_.global_shape()[1]});
    for_each_piece(pieces, wholes, [](const Tensor& piece, const Tensor& place) { place.copy_(piece); });
    return wholes;
  }

  Pending hand_back(Tensor& parts, Tensor wholes) const {
    const Tensor pieces = wholes.new_empty({holders_.size() * owned_, piece_[0], piece_[1]});
    for_each_piece(pieces, wholes, [](const Tensor& piece, const Tensor& place) { piece.copy_(place); });
    wholes.reset();
    return holders_.start_all_to_all(parts, pieces, owned_by_each_, Shape(holders_.size(), owned_));
  }

 private:
  template <class Copy>
  void for_each_piece(const Tensor& pieces, const Tensor& wholes, const Copy& copy) const {
    for (int member = 0; member < holders_.size(); ++member) {
      const Box box = layout_.box_of(holders_.world_rank_of(member));
      copy(at_origin(box).of(pieces.narrow(0, member * owned_, owned_)), box.of(wholes));
    }
  }

  const Layout& layout_;
  const Mesh& holders_;
  Shape piece_, owned_by_each_;
  int64_t owned_;
};

Tensor checked_transform(Matrices wholes, const std::function<Tensor(Matrices)>& transform) {
  if (wholes.values.numel() == 0) return wholes.values;
  const Shape shape = wholes.values.sizes().vec();
  const at::ScalarType dtype = wholes.values.scalar_type();
  const Tensor result = transform(std::move(wholes));
  if (result.sizes() != shape || result.scalar_type() != dtype) {
    throw Error("a matrix rule turned ", dtype, " ", at::IntArrayRef(shape), " into ", result.scalar_type(), " ",
                result.sizes());
  }
  return result.contiguous();
}

/// Joins the runs of a stack that the members of `mesh` hold.
Tensor join_runs(const Tensor& run, const Shape& runs, const Mesh& mesh) {
  if (mesh.size() == 1) return run;
  Shape shape = run.sizes().vec();
  shape[0] = std::ranges::max(runs);
  Tensor padded = run.new_zeros(shape);
  padded.narrow(0, 0, run.size(0)).copy_(run);
  if (shape[0] == 0) return padded;
  Tensor all = mesh.all_gather(padded);
  if (std::ranges::min(runs) == shape[0]) return all;
  Tensors found;
  for (int member = 0; member < mesh.size(); ++member) found.push_back(all.narrow(0, member * shape[0], runs[member]));
  return at::cat(found);
}

/// Of the owners' runs: those of one replica's holders, and each replica's sum.
Shape runs_of_holders(const Shape& runs, const ExchangeGroup& group, int replica) {
  const auto first = runs.begin() + int64_t{replica} * group.holders.size();
  return {first, first + group.holders.size()};
}

Shape runs_of_replicas(const Shape& runs, const ExchangeGroup& group) {
  Shape sums(group.replicas.size());
  for (int replica = 0; replica < group.replicas.size(); ++replica)
    sums[replica] = c10::sum_integers(runs_of_holders(runs, group, replica));
  return sums;
}

}  // namespace

Matrices::Matrices(Tensor parts, Layout matrix_layout, Tensor frobenius_norms)
    : values(std::move(parts)), layout(std::move(matrix_layout)), norms(std::move(frobenius_norms)) {
  if (layout.global_shape().size() != 2 || values.dim() != 3 || values.sizes().slice(1) != layout.box().sizes) {
    throw Error("a stack of shape ", values.sizes(), " does not hold this rank's parts, ",
                at::IntArrayRef(layout.box().sizes), ", of matrices with the global shape ",
                at::IntArrayRef(layout.global_shape()));
  }
}

Matrices Matrices::whole(Tensor values) {
  Layout layout({values.size(-2), values.size(-1)}, {});
  return {std::move(values), std::move(layout)};
}

Shape ExchangeGroup::even_runs(int64_t count) const {
  const Layout dealt = ownership(count);
  Shape runs(size());
  for (int owner = 0; owner < size(); ++owner) {
    const int world_rank = owner / holders.size() * replicas.stride() + owner % holders.size() * holders.stride();
    runs[owner] = dealt.box_of(world_rank).sizes[0];
  }
  return runs;
}

Tensor run_of(const Tensor& stack, const Shape& runs, int member) {
  return stack.narrow(0, c10::sum_integers(runs.begin(), runs.begin() + member), runs[member]);
}

MatrixExchange::MatrixExchange(Matrices parts, ExchangeGroup group, Shape runs)
    : group_(std::move(group)), runs_(std::move(runs)), parts_(std::move(parts)) {
  for (const Cut& cut : parts_.layout.cuts()) {
    if (!contains(group_.holders, cut.mesh))
      throw Error("matrices that are cut over ", cut.mesh.name(), " cannot be assembled on ", group_.holders.name());
  }
  const int replica = group_.replicas.rank();
  parts_.values = run_of(parts_.values, runs_of_replicas(runs_, group_), replica);
  if (parts_.norms.defined()) parts_.norms = run_of(parts_.norms, runs_of_replicas(runs_, group_), replica);
  if (group_.holders.size() == 1 || parts_.values.size(0) == 0) return;
  pending_ = Routes(parts_.layout, group_.holders, runs_of_holders(runs_, group_, replica))
                 .send_to_owners(arriving_, std::move(parts_.values));
}

void MatrixExchange::transform(const std::function<Tensor(Matrices)>& function) {
  if (!arriving_.defined()) {
    parts_.values = checked_transform({std::move(parts_.values), parts_.layout, parts_.norms}, function);
    return;
  }
  const Routes routes(parts_.layout, group_.holders, runs_of_holders(runs_, group_, group_.replicas.rank()));
  pending_.wait();
  Matrices wholes = Matrices::whole(routes.assemble(arriving_));
  arriving_.reset();
  pending_ = routes.hand_back(arriving_, checked_transform(std::move(wholes), function));
}

Tensor MatrixExchange::finish() {
  pending_.wait();
  const Shape runs = runs_of_replicas(runs_, group_);
  if (!arriving_.defined()) return join_runs(std::exchange(parts_.values, {}), runs, group_.replicas);
  const Tensor parts = at_origin(parts_.layout.box()).of(std::exchange(arriving_, {}));
  return join_runs(parts, runs, group_.replicas).contiguous();
}

void share_from_owners(const Tensor& stack, const ExchangeGroup& group, const Shape& runs) {
  if (group.size() == 1) return;
  const Shape of_holders = runs_of_holders(runs, group, group.replicas.rank());
  const Tensor of_replica = join_runs(run_of(stack, runs, group.rank()), of_holders, group.holders);
  stack.copy_(join_runs(of_replica, runs_of_replicas(runs, group), group.replicas));
}

MatrixView::MatrixView(const Parameter& parameter, bool flatten) : matrix({0, 0}, {}) {
  const Shape& shape = parameter.layout().global_shape();
  const int64_t leading = flatten || shape.size() == 1 ? 0 : std::ssize(shape) - 2;
  leading_shape.assign(shape.begin(), shape.begin() + leading);
  std::vector<Cut> cuts;
  for (const Cut& cut : parameter.layout().cuts()) {
    if (cut.mesh.size() == 1) continue;
    if (cut.axis > leading && std::ssize(shape) > leading + 2)
      throw InputError(parameter.name, " cannot be flattened, because ", cut.mesh.name(), " cuts its axis ", cut.axis);
    if (cut.axis < leading) leading_cuts.push_back(cut);
    if (cut.axis >= leading) cuts.push_back({cut.axis - leading, cut.mesh});
  }
  matrix = Layout({shape[leading], c10::multiply_integers(shape.begin() + leading + 1, shape.end())}, cuts);
  const Shape& local = parameter.layout().box().sizes;
  local_count =
      parameter.layout().placement().is_here() ? c10::multiply_integers(local.begin(), local.begin() + leading) : 0;
}

}  // namespace rhea
