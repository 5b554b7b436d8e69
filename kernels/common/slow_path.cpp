#include "rhea/kernels/common/slow_path.h"

#include <c10/util/Exception.h>

#include <utility>

namespace rhea::kernels {
namespace {

thread_local SlowPathLog* current_log = nullptr;

}  // namespace

SlowPathLog::Scope::Scope(SlowPathLog& log) : outer_(std::exchange(current_log, &log)) {}
SlowPathLog::Scope::~Scope() { current_log = outer_; }

void SlowPathLog::report(const std::string& message) {
  thread_local SlowPathLog fallback([](const std::string& text) { TORCH_WARN(text); });
  SlowPathLog& log = current_log != nullptr ? *current_log : fallback;
  if (log.said_.insert(message).second) log.warn_(message);
}

}  // namespace rhea::kernels
