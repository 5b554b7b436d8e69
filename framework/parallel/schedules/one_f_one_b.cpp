// 1F1B (Narayanan et al. 2021, arXiv:2104.04473): fill the pipeline, and then alternate one forward and one backward
// pass. With p ranks and m micro-batches, rank r holds the activations of at most p - r of them, and each rank idles
// for (p - 1) / (m + p - 1) of the step. On one rank this is gradient accumulation.
#include <algorithm>

#include "rhea/framework/parallel/schedules/schedule.h"

namespace rhea {

Schedule one_f_one_b(const PipelineShape& shape, int rank) {
  const int ahead = std::min(shape.ranks - rank - 1, shape.micro_batches);
  Schedule actions;
  for (int i = 0; i < shape.micro_batches + ahead; ++i) {
    if (i < shape.micro_batches) actions.push_back({Action::kForward, rank, i});
    if (i >= ahead) actions.push_back({Action::kBackward, rank, i - ahead});
  }
  return actions;
}

}  // namespace rhea
