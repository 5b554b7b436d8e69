#pragma once

#include <deque>

#include "rhea/framework/base/json.h"
#include "rhea/framework/parallel/stage.h"

namespace rhea {

/// The messages between this rank and the other ranks of its pipeline. Sends and receives only start a transfer, which
/// then runs beside the computation.
///
/// A receiver must know a message's tensors before they arrive, and only the sender's model code decides them. So the
/// first message on each `route` is preceded by a description, for which the receiver's host waits. Every later one
/// must match it. In training that happens in the first step, which is not captured.
class Links {
 public:
  Links(Mesh pp, at::Device device) : pp_(std::move(pp)), device_(device) {}

  /// `route` is any text that both ends use for messages that are alike. It also appears in errors.
  void send(const std::string& route, int rank, const Boundary& message);

  struct Incoming {
    Boundary message;  ///< Not to be read before wait_for().
    int64_t ticket = -1;
  };
  Incoming receive(const std::string& route, int rank);

  /// Waits for that transfer, and for all that were started before it, whose buffers it then lets go of.
  void wait_for(int64_t ticket);
  void wait_for_all() { wait_for(started_); }

 private:
  void send_description(const Json& description, int rank);
  Json receive_description(int rank) const;
  int64_t start(Pending transfer);

  Mesh pp_;
  at::Device device_;
  std::map<std::string, Json> descriptions_;
  std::deque<Pending> in_flight_;
  int64_t started_ = 0;
};

/// The parameters of which several ranks of a pipeline have a copy, such as a tied embedding. Each copy gets the sum of
/// all their gradients, so they all take the same update and stay equal.
class SharedWeights {
 public:
  explicit SharedWeights(const Module& model);

  /// Every rank of the pipeline must call it, after its other reductions.
  void sum_gradients();

 private:
  struct Shared {
    Parameter* parameter;
    bool has_grad_here = false, has_grad_anywhere = false;  // As in the first step.
  };

  void agree_on_gradients();

  const Context& context_;
  std::vector<Shared> shared_;
  bool has_agreed_ = false;
};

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
  void reschedule() { schedule_.reset(); }

  /// It is made when it is first needed, since a plan changes the number of micro-batches before that.
  const Schedule& schedule();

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
  std::optional<Schedule> schedule_;
  bool is_first_step_ = true;
};

}  // namespace rhea
