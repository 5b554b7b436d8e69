// A schedule is data: the list of actions that one rank takes in a step. It can be printed, simulated and tested
// without a model. Training and `rhea plan` walk the same list.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace rhea {

struct Action {
  enum Kind : uint8_t {
    kForward,
    kBackward,         ///< Both halves of the backward pass, layer by layer.
    kBackwardInput,    ///< The half that the stage before waits for: the gradient of this stage's input.
    kBackwardWeights,  ///< The other half: the gradients of this stage's weights.
    kReduce,           ///< Sums the weights' gradients so far over the data-parallel ranks.
    kSendActivations,  ///< To the next stage.
    kReceiveActivations,
    kSendGradients,  ///< To the stage before.
    kReceiveGradients,
  };

  Kind kind;
  int stage;  ///< Always one of this rank's.
  int micro_batch;

  bool computes() const { return kind < kReduce; }
  bool is_message() const { return kind > kReduce; }

  /// The stage at the other end of a message.
  int peer_stage() const { return kind == kSendActivations || kind == kReceiveGradients ? stage + 1 : stage - 1; }

  auto operator<=>(const Action&) const = default;
};

using Schedule = std::vector<Action>;

struct PipelineShape {
  int ranks, stages_per_rank, micro_batches;

  int stages() const { return ranks * stages_per_rank; }
};

/// Each of these gives the order in which one rank computes. complete() adds the reductions and the messages.
using ComputeOrder = Schedule (*)(const PipelineShape& shape, int rank);
Schedule one_f_one_b(const PipelineShape& shape, int rank);
Schedule interleaved_one_f_one_b(const PipelineShape& shape, int rank);
Schedule zero_bubble_v(const PipelineShape& shape, int rank);

/// The order of every rank.
std::vector<Schedule> on_all_ranks(ComputeOrder order, const PipelineShape& shape);

/// The same order, with each kBackwardWeights moved up to just behind its kBackwardInput.
Schedule without_late_weight_gradients(const Schedule& order);

/// For each stage, the rank in whose list it appears.
std::vector<int> ranks_of_stages(const std::vector<Schedule>& orders);

/// How long a stage takes for one micro-batch, in any unit. All three are above zero.
struct StageCost {
  double forward = 1, backward_input = 1, backward_weights = 1;
};

/// Adds the reductions, sends and receives to all ranks' orders.
///
/// One stage alone is gradient accumulation, and reduces after each micro-batch, so that no rank ever holds whole
/// gradients. In a pipeline, each stage reduces once, after its last micro-batch.
///
/// All ranks list their messages in one order: that in which a simulation with `costs` produces them. So the earliest
/// message that has not arrived is always the next one of both its ranks, and the job cannot deadlock, even if each
/// send blocks until it is received. Wrong costs can only lose time.
std::vector<Schedule> complete(const std::vector<Schedule>& orders, const std::vector<StageCost>& costs);

}  // namespace rhea
