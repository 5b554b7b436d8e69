#include "rhea/framework/train/callbacks/profiler.h"

#include "rhea/framework/train/trainer.h"

namespace rhea {

void Profiler::after_step(Trainer& trainer) {
  const Options& options = trainer.options();
  const int64_t step = trainer.steps_taken();
  if (trace_) {
    trainer.flush();
    const auto folder = std::filesystem::path(options.job.dump_folder) / "profile" / str("step-", step);
    trainer.defer_errors([&] { trace_->save(folder / str("rank-", trainer.dims().world.rank(), ".json")); });
    trace_.reset();
  } else if ((step + 1) % options.profiling.profile_freq == 0 && step < options.training.steps) {
    trainer.flush();
    trace_.emplace(trainer.model().context().device);
  }
}

}  // namespace rhea
