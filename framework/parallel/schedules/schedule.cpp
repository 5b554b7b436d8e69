#include "rhea/framework/parallel/schedules/schedule.h"

#include <algorithm>
#include <map>

#include "rhea/framework/parallel/schedules/simulation.h"

namespace rhea {
namespace {

/// Where an action goes in its rank's list. Of those with one time, a computation that ends then comes first, then the
/// messages that leave then, by their sender, and last a reduction. A receive thus comes before the computation during
/// which its message arrives, and the two overlap.
struct Place {
  enum Phase : uint8_t { kCompute, kMessage, kReduce };

  double time;
  Phase phase;
  size_t sender = 0;

  auto operator<=>(const Place&) const = default;
};

/// The send that follows a computation, and the matching receive. There may be no stage at the other end.
std::pair<Action, Action> message_after(const Action& action) {
  const auto [kind, stage, micro_batch] = action;
  if (kind == Action::kForward)
    return {{Action::kSendActivations, stage, micro_batch}, {Action::kReceiveActivations, stage + 1, micro_batch}};
  return {{Action::kSendGradients, stage, micro_batch}, {Action::kReceiveGradients, stage - 1, micro_batch}};
}

}  // namespace

std::vector<Schedule> on_all_ranks(ComputeOrder order, const PipelineShape& shape) {
  std::vector<Schedule> orders(shape.ranks);
  for (int rank = 0; rank < shape.ranks; ++rank) orders[rank] = order(shape, rank);
  return orders;
}

Schedule without_late_weight_gradients(const Schedule& order) {
  Schedule actions;
  for (const Action& action : order) {
    if (action.kind != Action::kBackwardWeights) actions.push_back(action);
    if (action.kind == Action::kBackwardInput)
      actions.push_back({Action::kBackwardWeights, action.stage, action.micro_batch});
  }
  return actions;
}

std::vector<int> ranks_of_stages(const std::vector<Schedule>& orders) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(orders); ++rank) {
    for (const Action& action : orders[rank]) {
      ranks.resize(std::max<size_t>(ranks.size(), action.stage + 1));
      ranks[action.stage] = rank;
    }
  }
  return ranks;
}

std::vector<Schedule> complete(const std::vector<Schedule>& orders, const std::vector<StageCost>& costs) {
  const Timeline timeline = simulate(orders, costs);
  const std::vector<int> rank_of = ranks_of_stages(orders);
  std::vector<std::map<Place, Action>> placed(orders.size());
  for (size_t rank = 0; rank < orders.size(); ++rank) {
    std::map<int, const Timeline::Entry*> last_of_stage;
    const auto reduce_after = [&](const Timeline::Entry& entry) {
      placed[rank][{entry.end, Place::kReduce}] = {Action::kReduce, entry.action.stage, entry.action.micro_batch};
    };
    for (const Timeline::Entry& entry : timeline.ranks[rank]) {
      const Action& action = entry.action;
      placed[rank][{entry.end, Place::kCompute}] = action;
      last_of_stage[action.stage] = &entry;
      if (rank_of.size() == 1 && action.kind == Action::kBackward) reduce_after(entry);

      const auto [send, receive] = message_after(action);
      if (action.kind == Action::kBackwardWeights || receive.stage < 0 || receive.stage == std::ssize(rank_of))
        continue;
      const size_t receiver = rank_of[receive.stage];
      if (receiver == rank) continue;
      placed[rank][{entry.end, Place::kMessage, rank}] = send;
      placed[receiver][{entry.end, Place::kMessage, rank}] = receive;
    }
    for (const auto& [stage, entry] : last_of_stage) {
      if (entry->action.kind != Action::kForward) reduce_after(*entry);  // Validation has nothing to reduce.
    }
  }
  std::vector<Schedule> schedules(orders.size());
  for (size_t rank = 0; rank < orders.size(); ++rank) {
    for (const auto& [place, action] : placed[rank]) schedules[rank].push_back(action);
  }
  return schedules;
}

}  // namespace rhea
