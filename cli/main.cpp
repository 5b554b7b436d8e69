// The rhea program. Exit status: 0 done, 2 bad configuration or input, 1 anything else.
#include <c10/util/Logging.h>

#include <iostream>

#include "help.h"
#include "rhea/framework/train/trainer.h"

namespace rhea::cli {
namespace {

std::string error_prefix = "rhea: ";

/// Leaves at once: tearing down a job whose peers are stuck could hang.
[[noreturn]] void fail(const std::string& message, int status) {
  std::cout.flush();
  std::cerr << error_prefix + message + '\n';
  std::_Exit(status);
}

/// Runs `action` and reports its failure while the objects around it still live.
void reporting_errors(const std::function<void()>& action) {
  try {
    action();
  } catch (const InputError& error) {
    fail(error.what(), 2);
  } catch (const c10::Error& error) {
    fail(std::getenv("TORCH_SHOW_CPP_STACKTRACES") != nullptr ? error.what() : error.what_without_backtrace(), 1);
  } catch (const std::exception& error) {
    fail(error.what(), 1);
  }
}

std::shared_ptr<Logger> logger_for(const Launch& launch) {
  const char* variable = std::getenv("LOG_RANK");
  const Strings ranks = split(variable != nullptr && *variable != '\0' ? variable : "0", ',');
  bool logs = false;
  for (const std::string& rank : ranks) {
    if (rank.empty() || rank.find_first_not_of("0123456789") != std::string::npos) {
      throw InputError("LOG_RANK must be ranks with commas between, such as 0,1, but is ", quote(variable));
    }
    if (rank.size() > 9 || std::stoi(rank) >= launch.world_size) {
      throw InputError("LOG_RANK names rank ", rank, ", but the last rank is ", launch.world_size - 1);
    }
    logs = logs || rank == std::to_string(launch.rank);
  }
  return logs ? console_logger(ranks.size() > 1 ? str("[rank ", launch.rank, "] ") : "") : std::make_shared<Logger>();
}

void train(const Strings& arguments) {
  const Launch launch = Launch::detect();
  if (launch.world_size > 1) error_prefix = str("rhea: rank ", launch.rank, ": ");
  Trainer trainer(Config::from_arguments(arguments),
                  {.logger = logger_for(launch),
                   .world = std::make_shared<World>(launch),
                   .on_stall = [](const std::string& message) { fail(message, 1); }});
  reporting_errors([&] { trainer.train(); });
}

void plan(const Strings& arguments) {
  Config config = Config::from_arguments(arguments);
  int world_size = 1;
  Schema::read(config.take("world_size"),
               [&](Schema& s) { s.field("world_size", world_size, "Ranks").between(1, 1 << 24); });
  const Options options(config);
  const bool on_gpu = options.job.device != DeviceChoice::kCpu;
  const at::ScalarType dtype = options.training.compute_dtype(on_gpu);
  const Plan planned = make_plan(options, world_size, dtype);
  std::cout << planned.to_string() << compare_expert_dispatch(options, planned, dtype);
}

void print_default_ranks(const Strings& arguments) {
  const Options options(Config::from_arguments(arguments));
  std::cout << std::max(1, options.job.device == DeviceChoice::kCpu ? 0 : visible_gpus()) << '\n';
}

void run(Strings arguments) {
  const bool wants_help =
      std::erase_if(arguments, [](const std::string& word) { return word == "--help" || word == "-h"; }) > 0;
  const std::string command = arguments.empty() || arguments[0].starts_with('-') ? "" : arguments[0];
  if (!command.empty()) arguments.erase(arguments.begin());
  const Strings commands{"train", "plan", "ranks", "options"};

  if (wants_help || command == "help") {
    std::cout << help_text(Config::from_arguments(arguments));
  } else if (command == "train") {
    train(arguments);
  } else if (command == "plan") {
    plan(arguments);
  } else if (command == "ranks") {
    print_default_ranks(arguments);
  } else if (command == "options") {
    std::cout << reference_page();
  } else {
    throw InputError(command.empty() ? "no command given."
                                     : str("unknown command ", quote(command), ".", suggestion(command, commands)),
                     " The commands are ", join(commands), "; see rhea --help.");
  }
}

}  // namespace
}  // namespace rhea::cli

int main(int argc, char** argv) {
  c10::initLogging();  // Reads TORCH_CPP_LOG_LEVEL.
  rhea::cli::reporting_errors([&] { rhea::cli::run({argv + 1, argv + argc}); });
  return 0;
}
