#include "rhea/framework/optim/matrices.h"

#include <ATen/ATen.h>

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
  Routes(const Layout& layout, const Mesh& holders, int64_t count)
      : layout_(layout), holders_(holders), piece_(layout.box_of(0).sizes) {  // Rank 0's part is the largest.
    const Layout ownership({count}, {{0, holders}});
    for (int member = 0; member < holders.size(); ++member)
      owned_by_each_.push_back(ownership.box_of(holders.world_rank_of(member)).sizes[0]);
    owned_ = ownership.box().sizes[0];
  }

  Tensor assemble(Tensor parts) const {
    if (parts.sizes().slice(1) != piece_)
      parts = at::constant_pad_nd(parts, {0, piece_[1] - parts.size(2), 0, piece_[0] - parts.size(1)});
    const Tensor pieces = holders_.all_to_all(parts, Shape(holders_.size(), owned_), owned_by_each_);
    parts.reset();
    Tensor wholes = pieces.new_empty({owned_, layout_.global_shape()[0], layout_.global_shape()[1]});
    for_each_piece(pieces, wholes, [](const Tensor& piece, const Tensor& place) { place.copy_(piece); });
    return wholes;
  }

  Tensor hand_back(Tensor wholes) const {
    const Tensor pieces = wholes.new_empty({holders_.size() * owned_, piece_[0], piece_[1]});
    for_each_piece(pieces, wholes, [](const Tensor& piece, const Tensor& place) { piece.copy_(place); });
    wholes.reset();
    return at_origin(layout_.box()).of(holders_.all_to_all(pieces, owned_by_each_, Shape(holders_.size(), owned_)));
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

/// Joins the runs of a stack of `count` that the members of `mesh` hold.
Tensor join_runs(const Tensor& run, int64_t count, const Mesh& mesh) {
  if (mesh.size() == 1) return run;
  Shape shape = run.sizes().vec();
  shape[0] = count;
  return ShardedTensor(run, Layout(shape, {{0, mesh}})).gather();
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

Tensor transform_whole(Matrices parts, const ExchangeGroup& group, const std::function<Tensor(Matrices)>& transform) {
  for (const Cut& cut : parts.layout.cuts()) {
    if (!contains(group.holders, cut.mesh))
      throw Error("matrices that are cut over ", cut.mesh.name(), " cannot be assembled on ", group.holders.name());
  }
  const int64_t count = parts.values.size(0);
  const Box share = group.ownership(count).outer().box();
  parts.values = parts.values.narrow(0, share.offsets[0], share.sizes[0]);
  if (parts.norms.defined()) parts.norms = share.of(parts.norms);

  if (group.holders.size() == 1 || share.sizes[0] == 0)
    return join_runs(checked_transform(std::move(parts), transform), count, group.replicas);
  const Routes routes(parts.layout, group.holders, share.sizes[0]);
  Tensor results = checked_transform(Matrices::whole(routes.assemble(std::move(parts.values))), transform);
  return join_runs(routes.hand_back(std::move(results)), count, group.replicas).contiguous();
}

void share_from_owners(const Tensor& stack, const ExchangeGroup& group) {
  if (group.holders.size() * group.replicas.size() == 1) return;
  const Layout ownership = group.ownership(stack.size(0));
  const ShardedTensor owned(stack.narrow(0, ownership.box().offsets[0], ownership.box().sizes[0]),
                            Layout(stack.sizes().vec(), ownership.cuts()));
  stack.copy_(owned.gather());
}

}  // namespace rhea
