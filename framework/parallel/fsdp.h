#pragma once

#include <deque>
#include <set>

#include "rhea/framework/nn/model.h"
#include "rhea/framework/parallel/bucket.h"
#include "rhea/framework/parallel/options.h"

namespace rhea {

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
