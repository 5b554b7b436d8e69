#pragma once

#include "rhea/framework/distributed/mesh.h"
#include "rhea/kernels/compact/compact.h"

namespace rhea {

/// A rectangular part of a tensor.
struct Box {
  Shape offsets, sizes;

  static Box whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }

  int64_t numel() const;
  Box intersection(const Box& other) const;

  /// The same part, counted from the start of `outer`.
  Box relative_to(const Box& outer) const;

  /// This part of `whole`, whose last axes are the box's.
  Tensor of(const Tensor& whole) const;
};

/// Splits an axis of length L over a mesh of W ranks, in runs of ceil(L / W). The last runs may be short or empty.
struct Cut {
  int64_t axis;
  Mesh mesh;
};

/// The ranks of a pipeline that hold a tensor. On the others its part is empty. For optimizer state that one rank owns,
/// `pp` is the whole world.
struct Placement {
  Mesh pp;
  std::vector<int> ranks{0};  ///< Of pp, in rising order.

  bool includes(int world_rank) const;
  bool is_here() const { return includes(pp.world_rank()); }
  bool is_everywhere() const { return std::ssize(ranks) == pp.size(); }
};

/// A global shape, the cuts that are applied to it in turn, and where in a pipeline it lives.
class Layout {
 public:
  Layout(Shape global_shape, std::vector<Cut> cuts, Placement placement = {});

  const Shape& global_shape() const { return global_shape_; }
  const std::vector<Cut>& cuts() const { return cuts_; }
  const Placement& placement() const { return placement_; }
  int64_t global_numel() const { return Box{{}, global_shape_}.numel(); }

  /// How many different shards there are, and how many ranks of the job hold each.
  int shards() const;
  int copies(const Mesh& world) const;

  /// This rank's part, and that of any other process.
  const Box& box() const { return box_; }
  Box box_of(int world_rank) const;

  /// For each different shard, the lowest world rank that holds it.
  std::vector<int> first_holders() const;

  /// The layout before the last cut.
  Layout outer() const;

  /// The local shape with the last cut's axis at its full run length, which is the same on all ranks of that cut.
  Shape padded_shape() const;

 private:
  Shape global_shape_;
  std::vector<Cut> cuts_;
  Placement placement_;
  Box box_;
};

/// This rank's part of a tensor. Code that needs a global size takes this type, so it cannot be handed a local one.
class ShardedTensor {
 public:
  /// `storage` has the layout's padded shape, or its exact local one. With `extra`, the local part is a CompactTensor.
  ShardedTensor(const Tensor& storage, Layout layout, OptionalTensor extra = {});

  static ShardedTensor zeros(const Layout& layout, const at::TensorOptions& options);

  /// Of a tensor that is the same on every rank.
  static ShardedTensor replicated(const Tensor& tensor) { return {tensor, Layout(tensor.sizes().vec(), {})}; }

  const Layout& layout() const { return layout_; }
  const Shape& global_shape() const { return layout_.global_shape(); }
  const Tensor& local() const { return local_; }
  const Tensor& padded() const { return padded_; }

  /// This rank's part with all its bits. Under optimizer.master_bits or 8-bit state, local() alone has only some.
  kernels::CompactTensor compact() const { return {local_, extra_}; }

  /// Calls `change` on this rank's part in a plain dtype, and keeps the result.
  void edit(const std::function<void(const Tensor&)>& change) const;

  /// The same for a function that writes all of the part, and reads none of it.
  void fill(const std::function<void(const Tensor&)>& write) const;

  /// A new tensor with the whole value. Every rank of the layout's meshes, and of its pipeline, must call this.
  Tensor gather() const;

  /// Takes this rank's part of `whole`.
  void assign(const Tensor& whole) const;

 private:
  Tensor join_shards() const;

  Layout layout_;
  Tensor padded_, local_;
  OptionalTensor extra_;
};

}  // namespace rhea
