#pragma once

#include <deque>
#include <set>

#include "rhea/framework/nn/model.h"
#include "rhea/framework/parallel/options.h"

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

  /// Whether it reduces an embedding's gradient, which is far larger than what else lies outside the blocks.
  bool reduces_embedding() const;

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

  /// One sharded or offloaded weight's gathered value, and the gradient that awaits its reduce-scatter.
  struct Whole final : Weight::Gatherer {
    Whole(Weight& sharded, const Bucket& owner);
    ~Whole() override { weight.set_gatherer(nullptr); }
    Whole(const Whole&) = delete;
    Whole& operator=(const Whole&) = delete;

    OptionalTensor read(bool takes_quantized) override;
    Weight::GradientTarget claim_gradient() override;
    void forget_gradient() override { grad.reset(); }

    bool travels_quantized() const;
    bool is_at_hand() const { return travels_quantized() && weight.shards().mesh.size() == 1; }
    Tensor value_shard();
    Transfer prepare_gather();
    void finish_gather(const Transfer& transfer);
    void release();

    Weight& weight;
    const Bucket& bucket;
    Tensor quantized, grad;  // Both have room for the shards' padding.
    Tensor fetched;          // The shard of an offloaded value, if training needs it after all.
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

/// Fully sharded data parallelism, for all the weights of this rank. They fall into buckets: one for each block, one
/// for the head, and the root with all the others, such as the embedding. A bucket is gathered just before it is used.
/// Its gradients are reduce-scattered while the next bucket computes, and then summed over the replicas (HSDP).
///
/// A pass only says when a bucket's forward and backward begin and end. What stays gathered is decided here.
class Fsdp {
 public:
  /// With `bucket_blocks`, each bucket takes one launch, and the next is prefetched.
  Fsdp(Model& model, const StageOptions& options);

  Bucket& bucket_of(const Block& block) const { return *bucket_of_.at(&block); }
  Bucket& head() const { return *bucket_of_.at(&model_.head()); }
  Bucket& root() { return buckets_.front(); }
  std::vector<Bucket*> buckets();

  /// Before a bucket's forward pass, and before its backward pass: waits for it, with `next` already on its way.
  void before_use(Bucket& bucket, Bucket* next = nullptr) const;

  /// `is_last` if the backward pass begins with this bucket.
  void after_forward(Bucket& bucket, bool is_last) const;
  void after_backward(Bucket& bucket) const;

  /// From now on, a step of several passes gathers its weights only once, and perhaps reduces its gradients only once.
  void keep_between_passes(ParallelismOptions::Keep keep);
  ParallelismOptions::Keep keeps() const { return keeps_; }

  /// Frees the bucket's gathered weights and starts to reduce its gradients. One reduction stays in flight until the
  /// next starts. If it `is_last` in the step, the sum over the replicas follows it.
  void reduce(Bucket& bucket, bool is_last);
  void finish_reduce();

  /// Reduces what is left. Each gradient shard then holds the sum over the data-parallel and the TP ranks.
  void finish_step();

  /// After an evaluation.
  void release_all();

 private:
  void sum_over_tp() const;

  Model& model_;
  ParallelismOptions::Reshard reshard_;
  ParallelismOptions::Keep keeps_ = ParallelismOptions::Keep::kNothing;
  GatherOptions options_;
  std::deque<Bucket> buckets_;  // In the model's order, which is the same on all ranks.
  std::map<const Module*, Bucket*> bucket_of_;
  Bucket* reducing_ = nullptr;
  bool is_last_reduction_ = false;
  std::set<const Bucket*> summed_;
  std::vector<Pending> replica_sums_;
};

}  // namespace rhea
