// What validation sets and tasks need to know of a run, and what they give back.
#pragma once

#include "rhea/framework/data/loader.h"
#include "rhea/framework/metrics/step_metrics.h"
#include "rhea/framework/nn/context.h"

namespace rhea {

struct EvaluationSetup {
  BatchPlan pass;
  int64_t samples_per_step;  ///< Of training.
  int64_t vocab_size;
  uint64_t seed;
  std::string assets;  ///< model.hf_assets_path.
};

/// A model on its mesh, in a trainer or in `rhea eval`.
struct EvaluatedModel {
  const Context& context;
  std::function<Tensor(const Tensor& tokens, const Tensor& labels)> loss, scores;  ///< As in ForwardPasses.

  /// Runs the reading of a pass's batch. It returns false, on every rank, if the evaluation is to end there.
  std::function<bool(const std::function<void()>& reading)> read;
};

struct EvaluationResults {
  StepMetrics::Values metrics;

  /// By task, item and choice.
  std::map<std::string, std::vector<std::vector<double>>> log_likelihoods;
};

}  // namespace rhea
