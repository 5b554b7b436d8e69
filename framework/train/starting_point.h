// Where a run starts, and whether its config may go on from there. A folder with checkpoints belongs to the run that
// wrote them, so whatever would make it another run's is refused, with the way out.
#pragma once

#include "rhea/framework/checkpoint/reader.h"
#include "rhea/framework/job/options.h"

namespace rhea {

struct StartingPoint {
  Shape own_steps;   ///< The run's own checkpoints, up to the one that it goes on from, which comes last.
  fs::path initial;  ///< Without those: the step or the Hugging Face folder of checkpoint.initial_load_path, if any.
  bool displaces_a_run =
      false;                   ///< The folder has the last state of another run, which its first step will move aside.
  bool loads_weights = false;  ///< All of them. LoRA's adapters may lie on a base that is drawn.
};

/// Rank 0 looks, since another host's view of a folder may be stale, and all ranks get its answer. It also clears away
/// what a killed job has left. Throws InputError if a run that does not resume would start among another's checkpoints.
StartingPoint find_starting_point(const Options& options, World& world, Logger& logger);

/// With the default training.global_batch_size, the batch would follow the number of ranks. If the run will resume,
/// this gives the config the batch that it had.
Config with_resumed_batch(Config config, const Options& options, int world_size);

/// The sequences in a full step of the run that wrote a checkpoint.
int64_t batch_size_of(const CheckpointReader& checkpoint);

/// How a config differs from a checkpoint's.
class ConfigChanges {
 public:
  ConfigChanges(const CheckpointReader& checkpoint, const Options& options);

  const std::vector<Difference>& all() const { return all_; }

  /// Those that change what is learnt, and not only how it is computed, saved or shown.
  std::vector<Difference> of_training() const;

  /// Throws CheckpointMisfit for another model or other adapters, and if it is the run's own checkpoint for another
  /// initial_load_path, unless checkpoint.allow_changes names what differs.
  void require_meant(bool is_own) const;

 private:
  fs::path checkpoint_;
  bool had_adapters_, has_adapters_;
  const CheckpointOptions& options_;
  std::vector<Difference> all_;
};

std::string to_string(const std::vector<Difference>& changes);

}  // namespace rhea
