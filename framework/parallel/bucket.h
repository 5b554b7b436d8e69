#pragma once

#include <deque>

#include "rhea/framework/nn/weight.h"

namespace rhea {

/// What a Bucket reads of FSDP's policy.
struct GatherOptions {
  bool coalesces = true;          ///< All weights of a bucket share one launch of each collective.
  bool gathers_quantized = true;  ///< A weight that has an FP8 copy travels as that, at half the bytes.
  bool keeps_gradients = false;   ///< Whole gradients are summed over the passes before they travel.
};

/// FSDP's unit: weights that are gathered together over dp_shard, and whose gradients are reduce-scattered together.
/// It gives their whole values and gradients memory, and takes it away. Collectives read and write that memory in
/// place, except where uneven shards leave padding inside a stack.
class Bucket {
 public:
  /// Weights of other pipeline ranks are left out. `options` must outlive it.
  Bucket(Weights weights, const Context& context, const GatherOptions& options);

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
  struct Whole;

  struct Transfer {
    Whole* of;
    Tensor whole;  // Each parameter's shards in rank order, padding included.
    Tensor shard;
    Tensor tight;  // For a gather: the stack that layers see. It is `whole` itself, unless that has padding inside.
    Tensors wholes() const;
    Tensors shards() const;
  };

  /// One sharded weight's gathered value, and the gradient that awaits its reduce-scatter.
  struct Whole final : Weight::Gatherer {
    Whole(Weight& sharded, const Bucket& owner);
    ~Whole() override { weight.set_gatherer(nullptr); }
    Whole(const Whole&) = delete;
    Whole& operator=(const Whole&) = delete;

    OptionalTensor read(bool takes_quantized) override;
    Weight::GradientTarget claim_gradient() override;
    void forget_gradient() override { grad.reset(); }

    bool travels_quantized() const;
    Transfer prepare_gather();
    void finish_gather(const Transfer& transfer);
    void release();

    Weight& weight;
    const Bucket& bucket;
    Tensor quantized, grad;  // Both have room for the shards' padding.
    bool is_gathered = false;
    bool needs_value = false;  // A layer has asked for more than the quantized copy.
  };

  template <class Start>
  std::vector<Pending> launch(const std::vector<Transfer>& transfers, Mesh Weight::Shards::* mesh_of,
                              const Start& start) const;

  Weights weights_;
  const Context& context_;
  const GatherOptions& options_;
  std::deque<Whole> wholes_;
  std::vector<Transfer> gathering_, reducing_;
  std::vector<Pending> gathers_, reductions_;
};

}  // namespace rhea
