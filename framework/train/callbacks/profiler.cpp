#include "rhea/framework/train/callbacks/profiler.h"

#include <torch/csrc/autograd/profiler_kineto.h>

#include "rhea/framework/train/trainer.h"

namespace rhea {

namespace kineto = torch::autograd::profiler;

void ProfilingOptions::describe(Schema& s) {
  s.field("enable_profiling", enable_profiling, "Write traces for Perfetto to profile/ in the dump folder");
  s.field("profile_freq", profile_freq, "Trace every this many steps").at_least(3);
}

Profiler::~Profiler() {
  if (tracing_) kineto::disableProfiler();
}

void Profiler::after_step(Trainer& trainer) {
  const Options& options = trainer.options();
  const int64_t step = trainer.steps_taken();
  if (tracing_) {
    trainer.flush();
    tracing_ = false;
    const auto folder = std::filesystem::path(options.job.dump_folder) / "profile" / str("step-", step);
    const auto trace = kineto::disableProfiler();
    const auto file = folder / str("rank-", trainer.dims().world.rank(), ".json");
    trainer.defer_errors([&] {
      std::filesystem::create_directories(folder);
      trace->save(file);
      if (!std::filesystem::exists(file)) throw Error("cannot write ", quote(file.string()));  // Kineto only logs that.
    });
  } else if ((step + 1) % options.profiling.profile_freq == 0 && step < options.training.steps) {
    trainer.flush();
    const kineto::ProfilerConfig config(kineto::ProfilerState::KINETO);
    std::set activities{kineto::ActivityType::CPU};
    if (trainer.model().context().device.is_cuda()) activities.insert(kineto::ActivityType::CUDA);
    kineto::prepareProfiler(config, activities);
    kineto::enableProfiler(config, activities);
    tracing_ = true;
  }
}

}  // namespace rhea
