#pragma once

#include "rhea/framework/nn/model.h"
#include "rhea/framework/parallel/options.h"
#include "rhea/framework/parallel/schedules/schedule.h"

namespace rhea {

/// Places in a list of blocks. By default, all of them.
struct Range {
  size_t first = 0, end = SIZE_MAX;
};

/// How a model is cut into stages, and which rank runs each. Every rank works out the same one.
class Partition {
 public:
  /// With a pipeline, this builds the model once on meta tensors, to learn its parts. `context` is what the real model
  /// will get. Throws InputError, with the numbers, if the model or the `micro_batches` of a step do not fit.
  Partition(const ModelOptions& model, const PipelineOptions& pipeline, const RecomputeOptions& recompute,
            Context context, int64_t micro_batches);

  int micro_batches() const { return shape_.micro_batches; }

  /// For later steps. Throws InputError if they are too few for the pipeline.
  void set_micro_batches(int64_t count);

  /// The fewest micro-batches with which the schedule reaches its steady state. More of them only repeat that, and need
  /// no more memory.
  int micro_batches_to_steady_state() const;

  int stages() const { return static_cast<int>(ranges_.size()); }
  Range blocks_of(int stage) const { return ranges_.at(stage); }
  int rank_of(int stage) const { return ranks_.at(stage); }

  /// In FLOPs for each token.
  const std::vector<StageCost>& costs() const { return costs_; }

  /// For Context::placements.
  const std::shared_ptr<std::map<std::string, Placement>>& placements() const { return placements_; }

  /// One for each rank of the pipeline. Evaluation takes only the forward passes.
  std::vector<Schedule> training_schedules() const;
  std::vector<Schedule> evaluation_schedules(int micro_batches) const;

 private:
  void place_tensors(SequentialModel& model, const Mesh& pp);
  void estimate_costs(SequentialModel& model, const RecomputeOptions& recompute);

  ComputeOrder order_ = one_f_one_b;
  PipelineShape shape_;
  bool recomputes_blocks_ = false;
  std::vector<Range> ranges_{Range()};
  std::vector<int> ranks_{0};
  std::vector<StageCost> costs_{StageCost()};
  std::shared_ptr<std::map<std::string, Placement>> placements_;
};

}  // namespace rhea
