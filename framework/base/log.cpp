#include "rhea/framework/base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

namespace rhea {
namespace {

class ConsoleLogger final : public Logger {
 public:
  explicit ConsoleLogger(std::string prefix)
      : logger_(std::move(prefix), std::make_shared<spdlog::sinks::stdout_color_sink_mt>()) {
    logger_.set_pattern("%^%T%$ %n%v");
  }

  void write(Level level, std::string_view message) override {
    if (level == Level::kWarning) {
      logger_.warn("warning: {}", message);
    } else {
      logger_.info("{}", message);
    }
  }

 private:
  spdlog::logger logger_;
};

}  // namespace

std::shared_ptr<Logger> console_logger(std::string prefix) {
  return std::make_shared<ConsoleLogger>(std::move(prefix));
}

}  // namespace rhea
