#pragma once

#include "rhea/framework/distributed/mesh.h"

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

/// A global shape, and the cuts that are applied to it in turn.
class Layout {
 public:
  Layout(Shape global_shape, std::vector<Cut> cuts);

  const Shape& global_shape() const { return global_shape_; }
  const std::vector<Cut>& cuts() const { return cuts_; }
  int64_t global_numel() const { return Box{{}, global_shape_}.numel(); }

  /// How many different shards there are.
  int shards() const;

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
  Box box_;
};

/// This rank's part of a tensor. Code that needs a global size takes this type, so it cannot be handed a local one.
class ShardedTensor {
 public:
  /// `storage` has the layout's padded shape, or its exact local one.
  ShardedTensor(const Tensor& storage, Layout layout);

  static ShardedTensor zeros(const Layout& layout, const at::TensorOptions& options);

  const Layout& layout() const { return layout_; }
  const Shape& global_shape() const { return layout_.global_shape(); }
  const Tensor& local() const { return local_; }
  const Tensor& padded() const { return padded_; }

  /// A new tensor with the whole value. Every rank of the layout's meshes must call this.
  Tensor gather() const;

  /// Takes this rank's part of `whole`.
  void assign(const Tensor& whole) const;

 private:
  Layout layout_;
  Tensor padded_, local_;
};

}  // namespace rhea
