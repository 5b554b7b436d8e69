// ZB-V (Qi et al. 2024, arXiv:2401.10241). The stages form a V: rank r of p runs stage r on the way down and stage
// 2p - 1 - r on the way up. Each backward pass is split in two, and the weights' halves, for which no other rank waits,
// fill the time that would be idle. If the three kinds of work take equally long and there are at least 2p - 1
// micro-batches, no rank waits between its first action and its last. It needs the memory of 1F1B's first rank.
#include <algorithm>
#include <map>

#include "rhea/framework/parallel/schedules/schedule.h"

namespace rhea {

Schedule zero_bubble_v(const PipelineShape& shape, int rank) {
  const int p = shape.ranks;
  const int down = rank;
  const int up = 2 * p - 1 - rank;
  using Work = std::pair<Action::Kind, int>;
  const Work forward_down{Action::kForward, down}, forward_up{Action::kForward, up};
  const Work input_down{Action::kBackwardInput, down}, input_up{Action::kBackwardInput, up};
  const Work weights_down{Action::kBackwardWeights, down}, weights_up{Action::kBackwardWeights, up};

  // Each kind of work takes the micro-batches in turn. Once it has had them all, its slots are passed over.
  Schedule actions;
  std::map<Work, int> taken;
  const auto repeat = [&](int times, std::initializer_list<Work> pattern) {
    for (int i = 0; i < times; ++i) {
      for (const Work& work : pattern) {
        if (taken[work] < shape.micro_batches) actions.push_back({work.first, work.second, taken[work]++});
      }
    }
  };
  repeat(2 * (p - rank) - 1, {forward_down});  // Until the first micro-batch is back on its way up.
  repeat(rank, {forward_up, forward_down});    // Until its gradient has come down to this rank.
  repeat(p - rank, {forward_up, input_up, weights_up});
  repeat(std::max(shape.micro_batches, 2 * p - 1) - p,
         {forward_down, input_down, weights_down, forward_up, input_up, weights_up});
  repeat(rank, {input_down, input_up});  // Other ranks wait for these, so the weights' halves are kept for the end.
  repeat(p - rank, {input_down, weights_down});
  repeat(rank, {weights_up});
  repeat(rank, {weights_down});
  return actions;
}

}  // namespace rhea
