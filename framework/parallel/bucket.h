#pragma once

#include "rhea/framework/nn/weight.h"

namespace rhea {

/// FSDP's unit: weights that are gathered together over dp_shard, and whose gradients are reduce-scattered together.
/// Collectives read and write the weights' own memory, except where uneven shards leave padding inside a stack.
class Bucket {
 public:
  /// With `coalesce`, all weights share one launch of each collective. Those of other pipeline ranks are left out.
  Bucket(Weights weights, const ParallelDims& dims, bool coalesce);

  /// Both do nothing for weights that are already there, or on their way.
  void start_gather();
  void gather();
  void release();

  /// Reduce-scatters the gradients that have arrived, into the shards or on top of them.
  void start_reduce();
  void finish_reduce();

  /// Whether start_reduce() would send anything.
  bool has_gradients() const;

  /// Whether it gathers an embedding, which is far larger than what else lies outside the blocks.
  bool gathers_embedding() const;

  /// The memory of its gathered weights, and that of their whole gradients.
  double gathered_bytes() const;
  double whole_gradient_bytes() const;

  /// Sums the gradient shards over the replicas.
  [[nodiscard]] std::vector<Pending> start_replica_sum() const;

 private:
  struct Transfer {
    Weight* weight;
    Tensor whole;  // Each parameter's shards in rank order, padding included.
    Tensor shard;
    Tensor tight;  // For a gather: the stack that layers see. It is `whole` itself, unless that has padding inside.
    Tensors wholes() const;
    Tensors shards() const;
  };

  template <class Start>
  std::vector<Pending> launch(const std::vector<Transfer>& transfers, Mesh Weight::* mesh_of, const Start& start) const;

  Weights weights_;
  Mesh replicas_;
  bool coalesce_;
  std::vector<Transfer> gathering_, reducing_;
  std::vector<Pending> gathers_, reductions_;
};

}  // namespace rhea
