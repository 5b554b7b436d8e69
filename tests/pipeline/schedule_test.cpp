// Schedules as data, without a model. The two ways of playing them here share no code with the library's simulation.
#include <deque>
#include <random>
#include <set>

#include "rhea/framework/parallel/schedules/simulation.h"
#include "support/support.h"

namespace rhea {
namespace {

using test::mentions;
using Schedules = std::vector<Schedule>;

Action matching(const Action& message) {
  const auto kind =
      static_cast<Action::Kind>(message.kind + ((message.kind - Action::kSendActivations) % 2 == 0 ? 1 : -1));
  return {kind, message.peer_stage(), message.micro_batch};
}

/// What must have happened on the same rank before an action.
std::optional<Action> prerequisite(const Action& action, const std::vector<int>& rank_of) {
  const auto [kind, stage, i] = action;
  const auto is_local = [&](int other) { return rank_of[other] == rank_of[stage]; };
  if (kind == Action::kSendActivations) return Action{Action::kForward, stage, i};
  if (kind == Action::kSendGradients || kind == Action::kBackwardWeights)
    return Action{Action::kBackwardInput, stage, i};
  if (kind == Action::kReduce) return Action{Action::kBackwardWeights, stage, i};
  if (action.is_message() || (kind == Action::kForward && stage == 0)) return std::nullopt;
  if (kind == Action::kForward)
    return is_local(stage - 1) ? Action{kind, stage - 1, i} : Action{Action::kReceiveActivations, stage, i};
  if (stage + 1 == std::ssize(rank_of)) return Action{Action::kForward, stage, i};
  return is_local(stage + 1) ? Action{Action::kBackwardInput, stage + 1, i}
                             : Action{Action::kReceiveGradients, stage, i};
}

/// A whole backward pass counts as both its halves.
std::vector<Action> effects_of(const Action& action) {
  if (action.kind != Action::kBackward) return {action};
  return {{Action::kBackwardInput, action.stage, action.micro_batch},
          {Action::kBackwardWeights, action.stage, action.micro_batch}};
}

/// The harshest network: a rank stands still at each send or receive until its peer has reached the matching one. What
/// ends under this also ends where transfers are buffered or run beside the computation.
bool ends_though_messages_block(const Schedules& schedules) {
  const std::vector<int> rank_of = ranks_of_stages(schedules);
  std::vector<size_t> next(schedules.size());
  const auto waits_at = [&](size_t rank, const Action& action) {
    return next[rank] < schedules[rank].size() && schedules[rank][next[rank]] == action;
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (size_t rank = 0; rank < schedules.size(); ++rank) {
      for (; next[rank] < schedules[rank].size(); ++next[rank], moved = true) {
        const Action& action = schedules[rank][next[rank]];
        if (!action.is_message()) continue;
        if (!waits_at(rank_of[action.peer_stage()], matching(action))) break;
        ++next[rank_of[action.peer_stage()]];
      }
    }
  }
  return std::ranges::equal(next, schedules, {}, {}, &Schedule::size);
}

/// Each action comes once, and after what it needs. Returns how many of each kind there are.
std::map<Action::Kind, int> check_order(const Schedules& schedules) {
  const std::vector<int> rank_of = ranks_of_stages(schedules);
  std::map<Action::Kind, int> counts;
  for (const Schedule& schedule : schedules) {
    std::set<Action> done;
    for (const Action& action : schedule) {
      const std::optional<Action> needed = prerequisite(action, rank_of);
      if (needed && !done.contains(*needed)) return {};
      for (const Action& effect : effects_of(action)) counts[effect.kind] += done.insert(effect).second ? 1 : 1000000;
    }
  }
  return counts;
}

/// As on a GPU: a rank's transfers take turns on a stream of their own. One starts when both ranks have reached it and
/// their earlier transfers are over. Stages cost 1 forward and 2 backward. Returns when the last rank is done.
int duration_on_streams(const Schedules& schedules) {
  const std::vector<int> rank_of = ranks_of_stages(schedules);
  const size_t ranks = schedules.size();
  std::vector<size_t> next(ranks);
  std::vector<int> compute_clock(ranks);
  std::vector<int> link_clock(ranks);
  std::vector<std::deque<std::pair<Action, int>>> posted(ranks);
  std::map<Action, int> arrived;
  for (bool moved = true; std::exchange(moved, false);) {
    for (size_t rank = 0; rank < ranks; ++rank) {
      for (; next[rank] < schedules[rank].size(); ++next[rank], moved = true) {
        const Action& action = schedules[rank][next[rank]];
        if (action.is_message()) posted[rank].emplace_back(action, compute_clock[rank]);
        if (!action.computes()) continue;
        if (const auto needed = prerequisite(action, rank_of); needed && needed->is_message()) {
          if (!arrived.contains(*needed)) break;
          compute_clock[rank] = std::max(compute_clock[rank], arrived[*needed]);
        }
        compute_clock[rank] += static_cast<int>(effects_of(action).size());
      }
      if (posted[rank].empty()) continue;
      const auto [own, since] = posted[rank].front();
      const int peer = rank_of[own.peer_stage()];
      if (posted[peer].empty() || posted[peer].front().first != matching(own)) continue;
      const int now = std::max({since, posted[peer].front().second, link_clock[rank], link_clock[peer]});
      arrived[own] = arrived[matching(own)] = link_clock[rank] = link_clock[peer] = now;
      posted[rank].pop_front();
      posted[peer].pop_front();
      moved = true;
    }
  }
  return std::ranges::max(compute_clock);
}

Schedules with_equal_stages(ComputeOrder order, const PipelineShape& shape) {
  return complete(on_all_ranks(order, shape), std::vector<StageCost>(shape.stages()));
}

void check_shape(ComputeOrder order, const PipelineShape& shape, std::mt19937& random) {
  SCOPED_TRACE(
      str(shape.ranks, " ranks x ", shape.stages_per_rank, " stages, ", shape.micro_batches, " micro-batches"));
  const auto any = [&] { return static_cast<double>(1 + random() % 20); };
  std::vector<StageCost> uneven(shape.stages());
  for (StageCost& cost : uneven) cost = {any(), any(), any()};
  Schedules orders = on_all_ranks(order, shape);
  const int passes = shape.stages() * shape.micro_batches;
  for (const Schedules& schedules : {with_equal_stages(order, shape), complete(orders, uneven)}) {
    ASSERT_TRUE(ends_though_messages_block(schedules));
    auto counts = check_order(schedules);
    for (const Action::Kind kind : {Action::kForward, Action::kBackwardInput, Action::kBackwardWeights})
      ASSERT_EQ(counts[kind], passes);
    ASSERT_EQ(counts[Action::kReduce], shape.stages());
  }
  for (Schedule& actions : orders) std::erase_if(actions, [](const Action& a) { return a.kind != Action::kForward; });
  const Schedules validation = complete(orders, uneven);
  ASSERT_TRUE(ends_though_messages_block(validation));
  ASSERT_EQ(check_order(validation)[Action::kForward], passes);
}

TEST(Schedules, NoneDeadlocksWithUpTo16RanksAnd64MicroBatches) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  for (int ranks = 2; ranks <= 16; ++ranks) {
    for (int micro_batches = 1; micro_batches <= 64 && !HasFatalFailure(); ++micro_batches) {
      check_shape(one_f_one_b, {ranks, 1, micro_batches}, random);
      check_shape(zero_bubble_v, {ranks, 2, micro_batches}, random);
      check_shape([](const PipelineShape& shape,
                     int rank) { return without_late_weight_gradients(zero_bubble_v(shape, rank)); },
                  {ranks, 2, micro_batches}, random);
      for (int laps = 2; laps <= std::max(2, 16 / ranks); ++laps)
        check_shape(interleaved_one_f_one_b, {ranks, laps, micro_batches}, random);
    }
  }
}

TEST(Schedules, TheTestsAndTheSimulationSeeADeadlock) {
  Schedules schedules = with_equal_stages(one_f_one_b, {2, 1, 4});
  const auto receive = std::ranges::find(schedules[1], Action{Action::kReceiveActivations, 1, 1});
  const auto send = std::ranges::find(schedules[1], Action{Action::kSendGradients, 1, 0});
  std::iter_swap(receive, send);
  EXPECT_FALSE(ends_though_messages_block(schedules));

  schedules = on_all_ranks(one_f_one_b, {2, 1, 4});
  std::swap(schedules[0][0], schedules[0][2]);
  EXPECT_TRUE(test::throws<Error>([&] { simulate(schedules, std::vector<StageCost>(2)); }, {"deadlocks", "0B0"}));
}

TEST(Schedules, IdleSharesEqualTheirClosedForms) {
  for (const int p : {2, 3, 4, 8, 16}) {
    for (int m = p; m <= 64; ++m) {
      for (const int v : {1, 2, 3, 4}) {
        if (p * v > 32) continue;
        const Schedules schedules = with_equal_stages(v == 1 ? one_f_one_b : interleaved_one_f_one_b, {p, v, m});
        const Timeline timeline = simulate(schedules, std::vector<StageCost>(p * v));
        for (int rank = 0; rank < p; ++rank)
          ASSERT_NEAR(timeline.idle_share(rank), (p - 1.0) / (v * m + p - 1), 1e-12) << p << " " << v << " " << m;
        ASSERT_EQ(duration_on_streams(schedules), 3 * (v * m + p - 1)) << "the order of the messages costs time";
      }
      // Each rank of the V only starts one forward pass later than the rank before.
      if (m >= 2 * p - 1) {
        ASSERT_EQ(duration_on_streams(with_equal_stages(zero_bubble_v, {p, 2, m})), 6 * m + p - 1);
      }
    }
  }
}

int most_passes_in_flight(const Schedule& schedule) {
  int now = 0;
  int most = 0;
  for (const Action& action : schedule) {
    now += action.kind == Action::kForward ? 1 : 0;
    now -= action.kind == Action::kBackward || action.kind == Action::kBackwardWeights ? 1 : 0;
    most = std::max(most, now);
  }
  return most;
}

TEST(Schedules, TheNumberOfPassesInFlightIsBounded) {
  for (int rank = 0; rank < 8; ++rank) {
    EXPECT_EQ(most_passes_in_flight(one_f_one_b({8, 1, 64}, rank)), 8 - rank);
    EXPECT_LE(most_passes_in_flight(zero_bubble_v({8, 2, 64}, rank)), 16);
    EXPECT_EQ(most_passes_in_flight(interleaved_one_f_one_b({8, 2, 64}, rank)), 8 + 2 * (7 - rank) + 1);
  }
}

TEST(Schedules, OneStageIsGradientAccumulation) {
  const Schedule expected{{Action::kForward, 0, 0}, {Action::kBackward, 0, 0}, {Action::kReduce, 0, 0},
                          {Action::kForward, 0, 1}, {Action::kBackward, 0, 1}, {Action::kReduce, 0, 1}};
  EXPECT_EQ(with_equal_stages(one_f_one_b, {1, 1, 2}).at(0), expected);
}

TEST(Schedules, AreDrawnAsText) {
  EXPECT_TRUE(
      mentions(draw(with_equal_stages(one_f_one_b, {2, 1, 2})),
               {"  rank 0   0F0 0F1 .   .   0B0---- .   0B1----\n  rank 1   .   1F0 1B0---- 1F1 1B1---- .   .\n"}));
}

}  // namespace
}  // namespace rhea
