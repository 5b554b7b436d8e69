#pragma once

#include <memory>

#include "rhea/framework/base/text.h"

namespace rhea {

/// Where a trainer's messages go. The base class drops them.
class Logger {
 public:
  enum class Level : uint8_t { kInfo, kWarning };

  virtual ~Logger() = default;
  virtual void write(Level /*level*/, std::string_view /*message*/) {}

  template <class... Words>
  void info(const Words&... words) {
    write(Level::kInfo, str(words...));
  }
  template <class... Words>
  void warn(const Words&... words) {
    write(Level::kWarning, str(words...));
  }
};

/// Writes to standard output, each message after the time and `prefix`. It leaves spdlog's global registry alone.
std::shared_ptr<Logger> console_logger(std::string prefix = "");

}  // namespace rhea
