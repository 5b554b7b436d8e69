#pragma once

#include "rhea/framework/parallel/schedules/schedule.h"

namespace rhea {

/// When each rank computes what.
struct Timeline {
  struct Entry {
    Action action;
    double start, end;
  };

  std::vector<std::vector<Entry>> ranks;
  double duration = 0;

  /// The part of the step in which the rank has nothing to compute: its pipeline bubble.
  double idle_share(int rank) const;
};

/// Plays the ranks' lists, in which each computation starts as soon as its input is there. A message between two ranks
/// takes `message_time`, and a reduction none. Throws if the ranks wait for each other for ever.
Timeline simulate(const std::vector<Schedule>& schedules, const std::vector<StageCost>& costs, double message_time = 0);

/// The same for stages of equal cost, as text: a row for each rank, with time running to the right.
std::string draw(const std::vector<Schedule>& schedules);

}  // namespace rhea
