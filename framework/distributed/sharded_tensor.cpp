#include "rhea/framework/distributed/sharded_tensor.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"

namespace rhea {

int64_t Box::numel() const { return c10::multiply_integers(sizes); }

Box Box::intersection(const Box& other) const {
  Box common = *this;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    common.offsets[axis] = std::max(offsets[axis], other.offsets[axis]);
    const int64_t end = std::min(offsets[axis] + sizes[axis], other.offsets[axis] + other.sizes[axis]);
    common.sizes[axis] = std::max<int64_t>(end - common.offsets[axis], 0);
  }
  return common;
}

Box Box::relative_to(const Box& outer) const {
  Box moved = *this;
  for (size_t axis = 0; axis < sizes.size(); ++axis) moved.offsets[axis] -= outer.offsets[axis];
  return moved;
}

Tensor Box::of(const Tensor& whole) const {
  Tensor part = whole;
  const int64_t axes = std::ssize(sizes);
  for (int64_t axis = 0; axis < axes; ++axis) {
    const bool is_whole = offsets[axis] == 0 && sizes[axis] == part.size(axis - axes);
    if (axis == 0 || !is_whole) part = part.narrow(axis - axes, offsets[axis], sizes[axis]);
  }
  return part;
}

bool Placement::includes(int world_rank) const { return std::ranges::count(ranks, pp.rank_of(world_rank)) > 0; }

Layout::Layout(Shape global_shape, std::vector<Cut> cuts, Placement placement)
    : global_shape_(std::move(global_shape)), cuts_(std::move(cuts)), placement_(std::move(placement)) {
  for (const Cut& cut : cuts_) {
    if (cut.axis < 0 || cut.axis >= std::ssize(global_shape_)) {
      throw Error("cannot cut axis ", cut.axis, " of the global shape ", at::IntArrayRef(global_shape_));
    }
  }
  box_ = box_of((cuts_.empty() ? placement_.pp : cuts_[0].mesh).world_rank());
}

int Layout::shards() const {
  int count = 1;
  for (const Cut& cut : cuts_) count *= cut.mesh.size();
  return count;
}

int Layout::copies(const Mesh& world) const {
  return world.size() / placement_.pp.size() * static_cast<int>(placement_.ranks.size()) / shards();
}

Box Layout::box_of(int world_rank) const {
  Box box = Box::whole(global_shape_);
  for (const Cut& cut : cuts_) {
    int64_t& size = box.sizes[cut.axis];
    const int64_t run = ceil_div(size, cut.mesh.size());
    const int64_t start = std::min(size, run * cut.mesh.rank_of(world_rank));
    box.offsets[cut.axis] += start;
    size = std::min(run, size - start);
  }
  if (!placement_.includes(world_rank) && !box.sizes.empty()) box.sizes[0] = 0;
  return box;
}

std::vector<int> Layout::first_holders() const {
  std::vector<int> ranks{placement_.ranks.at(0) * placement_.pp.stride()};
  for (const Cut& cut : cuts_) {
    const size_t before = ranks.size();
    for (size_t i = before; i < before * cut.mesh.size(); ++i) ranks.push_back(ranks[i - before] + cut.mesh.stride());
  }
  return ranks;
}

Layout Layout::outer() const {
  return cuts_.empty() ? *this : Layout(global_shape_, {cuts_.begin(), cuts_.end() - 1}, placement_);
}

Shape Layout::padded_shape() const {
  Shape shape = outer().box().sizes;
  if (!cuts_.empty()) shape[cuts_.back().axis] = ceil_div(shape[cuts_.back().axis], cuts_.back().mesh.size());
  return shape;
}

ShardedTensor::ShardedTensor(const Tensor& storage, Layout layout, OptionalTensor extra)
    : layout_(std::move(layout)), padded_(storage), extra_(std::move(extra)) {
  const Shape& sizes = layout_.box().sizes;
  if (storage.sizes() != layout_.padded_shape() && storage.sizes() != sizes) {
    throw Error("a shard of shape ", storage.sizes(), " is not this rank's part, ", at::IntArrayRef(sizes),
                ", of the global shape ", at::IntArrayRef(layout_.global_shape()));
  }
  local_ = Box::whole(sizes).of(storage);
}

ShardedTensor ShardedTensor::zeros(const Layout& layout, const at::TensorOptions& options) {
  return {at::zeros(layout.padded_shape(), options), layout};
}

Tensor ShardedTensor::gather() const {
  const Placement& placement = layout_.placement();
  if (placement.is_everywhere()) return join_shards();
  // The first pipeline rank that holds it hands it to the others, which add zeros.
  Tensor whole = placement.is_here() ? join_shards() : local_.new_empty(global_shape(), compact().decoded_dtype());
  if (placement.pp.rank() != placement.ranks[0]) whole.zero_();
  placement.pp.all_reduce(whole);
  return whole;
}

Tensor ShardedTensor::join_shards() const {
  Tensor part = compact().decoded();
  for (Layout layout = layout_; !layout.cuts().empty(); layout = layout.outer()) {
    const Cut& cut = layout.cuts().back();
    if (cut.mesh.size() == 1) continue;
    const ShardedTensor piece = zeros(layout, part.options());
    piece.local().copy_(part);
    const Tensor joined = cut.mesh.all_gather(piece.padded().movedim(cut.axis, 0)).movedim(0, cut.axis);
    part = joined.narrow(cut.axis, 0, layout.outer().box().sizes[cut.axis]);
  }
  return part.is_same(local_) ? part.clone(at::MemoryFormat::Contiguous) : part.contiguous();
}

void ShardedTensor::assign(const Tensor& whole) const {
  if (whole.sizes() != global_shape()) {
    throw Error("cannot assign shape ", whole.sizes(), " to a tensor of global shape ",
                at::IntArrayRef(global_shape()));
  }
  fill([&](const Tensor& part) { part.copy_(layout_.box().of(whole)); });
}

void ShardedTensor::fill(const std::function<void(const Tensor&)>& write) const {
  const Tensor part = compact().extra ? at::empty_like(local_, compact().decoded_dtype()) : local_;
  write(part);
  compact().store(part);
}

void ShardedTensor::edit(const std::function<void(const Tensor&)>& change) const {
  const Tensor part = compact().decoded();
  change(part);
  compact().store(part);
}

}  // namespace rhea
