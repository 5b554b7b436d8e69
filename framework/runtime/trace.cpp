#include "rhea/framework/runtime/trace.h"

#include <torch/csrc/autograd/profiler_kineto.h>

#include "rhea/framework/base/error.h"

namespace rhea {

namespace kineto = torch::autograd::profiler;

Trace::Trace(c10::Device device) {
  const kineto::ProfilerConfig config(kineto::ProfilerState::KINETO);
  std::set activities{kineto::ActivityType::CPU};
  if (device.is_cuda()) activities.insert(kineto::ActivityType::CUDA);
  kineto::prepareProfiler(config, activities);
  kineto::enableProfiler(config, activities);
}

Trace::~Trace() {
  if (is_recording_) kineto::disableProfiler();
}

void Trace::save(const std::filesystem::path& file) {
  is_recording_ = false;
  const auto result = kineto::disableProfiler();
  std::filesystem::create_directories(file.parent_path());
  result->save(file);
  if (!std::filesystem::exists(file)) throw Error("cannot write ", quote(file.string()));  // Kineto only logs that.
}

}  // namespace rhea
