// Interleaved 1F1B (Narayanan et al. 2021, arXiv:2104.04473). Rank r of p runs the v stages r, r + p, r + 2p, ..., so a
// micro-batch goes round the ranks v times. Stages are v times shorter than in 1F1B, and so is the time to fill the
// pipeline: with m micro-batches, each rank idles for (p - 1) / (v m + p - 1) of the step.
#include <algorithm>

#include "rhea/framework/parallel/schedules/schedule.h"

namespace rhea {

Schedule interleaved_one_f_one_b(const PipelineShape& shape, int rank) {
  const auto [p, v, m] = shape;

  // A rank takes a group of micro-batches through one of its stages before it turns to the next. A group needs at least
  // p of them, so that its first has come round when its last is done. The first m % groups groups take one more.
  const int groups = std::max(1, m / p);
  const auto start_of = [groups, size = m / groups, rest = m % groups](int g) { return g * size + std::min(g, rest); };
  Schedule forwards;
  Schedule backwards;
  for (int group = 0; group < groups; ++group) {
    for (int lap = 0; lap < v; ++lap) {
      for (int i = start_of(group); i < start_of(group + 1); ++i) {
        forwards.push_back({Action::kForward, lap * p + rank, i});
        backwards.push_back({Action::kBackward, (v - 1 - lap) * p + rank, i});
      }
    }
  }

  // Run forward until the first micro-batch has reached the last stage and its gradient has come back. Then alternate.
  const int ahead = std::min((v - 1) * start_of(1) + 2 * (p - 1 - rank), v * m);
  Schedule actions;
  for (int i = 0; i < v * m + ahead; ++i) {
    if (i < v * m) actions.push_back(forwards[i]);
    if (i >= ahead) actions.push_back(backwards[i - ahead]);
  }
  return actions;
}

}  // namespace rhea
