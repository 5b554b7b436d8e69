// One rank of a job on one GPU, over modelled links: what a user wants to know before queueing for a cluster.
#pragma once

#include "rhea/framework/distributed/link_speeds.h"
#include "rhea/framework/plan/plan.h"

namespace rhea {

struct RehearsalOptions {
  /// What is timed with free links besides: each kind of collective alone and all together, only that, or nothing.
  enum class Breakdown : uint8_t { kEach, kTotal, kNone };

  int world_size = 1;
  LinkSpeeds links;
  double seconds = 3;
  Breakdown breakdown = Breakdown::kEach;

  void describe(Schema& s);
};

/// All times are in seconds, for one step.
struct Rehearsal {
  struct Collective {
    std::string kind;  ///< Such as "all-gather on tp".
    int64_t launches;
    double link_seconds;  ///< How long they keep their links busy.

    /// How much faster the step is if they alone are free. Not measured for a kind that can hardly matter.
    std::optional<double> lost_seconds;
  };

  struct PipelineRank {
    double busy_seconds, peak_bytes;
  };

  RehearsalOptions options;
  Plan plan;
  DeviceInfo device;
  double step_seconds = 0, peak_bytes = 0, reserved_bytes = 0;
  std::optional<double> free_seconds;   ///< With all links free.
  std::vector<Collective> collectives;  ///< In a pipeline, each on the rank that has most of it.
  std::vector<PipelineRank> ranks;      ///< Empty without a pipeline.

  std::string to_string() const;
};

/// The tokens are random, and only a trace is written, if the options ask for one. The ranks of a pipeline run one
/// after another. Their stages are timed, and the schedule is then played with those times.
Rehearsal rehearse(Options options, const RehearsalOptions& how, const std::shared_ptr<Logger>& logger);

}  // namespace rhea
