#pragma once

#include "rhea/framework/distributed/nccl_settings.h"
#include "rhea/framework/job/options.h"
#include "rhea/framework/parallel/schedules/schedule.h"

namespace rhea {

/// What the fullest rank of a job would hold and send.
struct Plan {
  struct Traffic {
    std::string mesh, collective;
    int ranks;
    int64_t launches = 0;
    double bytes = 0;  ///< That the rank sends in a step, by the ring algorithm.
  };

  struct Pipeline {
    struct Rank {
      std::string stages, layers;  ///< In words, such as "0, 7" and "0-8, 71-79".
      double persistent_bytes, peak_bytes, idle_share;
    };

    std::string summary;
    std::vector<Rank> ranks;
    double even_idle_share;  ///< If all stages took equally long.
  };

  ParallelDims dims;
  BatchPlan batch{};
  at::ScalarType dtype = at::kFloat;
  int64_t parameters = 0, trained_parameters = 0, vocab_size = 0;
  double flops_per_token = 0;
  bool has_passes = false, has_experts = false, has_exact_dispatch = false;
  Strings grouping;
  double frozen_bytes = 0, master_bytes = 0, gradient_bytes = 0, compute_copy_bytes = 0, optimizer_bytes = 0;
  double peak_bytes = 0;  ///< Those five, with activations, gathered weights and unreduced gradients at their highest.
  double validation_bytes = 0;  ///< What a pass of validation adds to that. A graph keeps its own memory meanwhile.
  double offloaded_bytes = 0;   ///< In host memory, and in none of the above.
  double async_save_bytes = 0;  ///< Likewise: the copy that checkpoint.async_mode writes from.
  int communicators = 0;
  std::vector<Traffic> traffic;
  std::string obstacle;              ///< Why the passes ended early, if a plugin uses what meta tensors lack.
  std::vector<Schedule> schedules;   ///< One for each rank of the pipeline.
  std::optional<Pipeline> pipeline;  ///< If there is more than one.

  int64_t samples_per_step() const { return batch.samples_per_rank() * dims.batch.size(); }
  double persistent_bytes() const {
    return frozen_bytes + master_bytes + gradient_bytes + compute_copy_bytes + optimizer_bytes;
  }
  double tensor_bytes() const { return peak_bytes + validation_bytes; }
  double host_bytes() const { return offloaded_bytes + async_save_bytes; }
  double nccl_bytes() const { return communicators * kCommunicatorBytes; }
  std::string count_parameters() const;  ///< In words.
  std::string to_string() const;
  std::string draw_schedule() const;
};

/// Builds the real model on meta tensors and runs its passes there, so it needs no GPU and also serves plugins.
/// Throws InputError if the mesh, the model and the batch do not fit together.
/// Without `with_passes`, peak_bytes is only what persists, and there is no traffic.
Plan make_plan(const Options& options, int world_size, at::ScalarType dtype, bool with_passes = true);

/// What fixed and exact messages would each cost a job with expert parallelism; otherwise empty.
std::string compare_expert_dispatch(Options options, const Plan& plan, at::ScalarType dtype);

}  // namespace rhea
