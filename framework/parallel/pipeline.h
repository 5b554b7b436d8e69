#pragma once

#include "rhea/framework/parallel/links.h"
#include "rhea/framework/parallel/shared_weights.h"
#include "rhea/framework/parallel/stage.h"

namespace rhea {

/// This rank's stages, and the loop that takes them through a schedule. A job without pipeline parallelism is a
/// pipeline of one stage, whose schedule is gradient accumulation.
class Pipeline {
 public:
  /// Makes micro-batch i when it is needed, so that no more of them exist than are in flight.
  using MicroBatches = std::function<Batch(int index)>;

  Pipeline(Model& model, const Partition& partition, StageOptions options);

  /// Adds the gradient of batch.grad_scale * (the sum of the tokens' losses) over the step's micro-batches. Afterwards,
  /// each gradient shard holds the sum over all ranks. Returns this rank's part of the summed loss.
  Tensor train(const MicroBatches& micro_batches, const Tensor& token_weight);

  /// Returns the same loss, and changes nothing.
  Tensor evaluate(const MicroBatches& micro_batches, int count);

  /// From now on, a step of several passes gathers its weights only once, and perhaps reduces its gradients only once.
  /// A pipeline of several stages does both anyway.
  void keep_between_passes(ParallelismOptions::Keep keep);

  /// The memory that this would add. It is 0 if it would change nothing, or has been chosen already.
  double bytes_to_keep(ParallelismOptions::Keep keep);

  /// Call when the partition has got another number of micro-batches.
  void reschedule();

  const Schedule& schedule() const { return schedule_; }

  /// If set, a step calls it before each action with its place in schedule(), and at the end with the size of that.
  std::function<void(int64_t)> on_action;

 private:
  class ScheduleRun;

  Model& model_;
  const Partition& partition_;
  StageOptions options_;
  Fsdp fsdp_;
  std::map<int, Stage> stages_;
  Links links_;
  SharedWeights shared_;
  Schedule schedule_;
  bool is_first_step_ = true;
};

}  // namespace rhea
