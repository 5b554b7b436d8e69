// The commands that train, or prepare to.
#include <csignal>
#include <iostream>

#include "commands.h"
#include "failure.h"
#include "rhea/framework/plan/fit_to_memory.h"
#include "rhea/framework/plan/rehearsal.h"
#include "rhea/framework/plan/ways_to_fit.h"
#include "rhea/framework/train/trainer.h"
#include "stop_signals.h"

namespace rhea::cli {
namespace {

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

}  // namespace

void train(const Config& config) {
  const Launch launch = Launch::detect();
  StopSignals::keep_early_warning();
  int lost_to = 0;
  {
    Trainer trainer(config, {.logger = logger_for(launch),
                             .world = std::make_shared<World>(launch),
                             .on_stall = [](const std::string& message) { fail(message, 1); }});
    std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `tee` that reads the log.
    {
      const StopSignals signals(trainer);
      reporting_errors([&] { trainer.train(); });
      if (!trainer.options().checkpoint.saves()) lost_to = signals.received();
    }
    // A job that has saved and is leaving should not be reported as killed.
    for (const int number : {SIGTERM, SIGHUP, SIGUSR1}) std::signal(number, SIG_IGN);
  }
  if (lost_to != 0) fail("stopped with nothing saved, as checkpoint.enable is false", 128 + lost_to);
}

void plan(Config config) {
  int world_size = 1;
  bool draws = false;
  Toggle searches = Toggle::kAuto;
  take_arguments(config, [&](Schema& s) {
    s.field("world_size", world_size, "Ranks").between(1, 1 << 24);
    s.field("draw_schedule", draws, "Draw the order of each rank's passes");
    s.toggle("search", searches, "If the job does not fit, look for settings that do; `auto` spares a long pipeline");
  });
  Options options(config);
  for (const std::string& note : options.notes) std::cout << "Config: " << note << '\n';
  for (const std::string& need : options.needs) std::cout << "Before training: " << need << '\n';
  if (!options.notes.empty() || !options.needs.empty()) std::cout << '\n';
  const bool on_gpu = options.job.device != DeviceChoice::kCpu;
  const at::ScalarType dtype = options.training.compute_dtype(on_gpu);
  constexpr double kH100Bytes = 79.1 * 0x1p30;
  for (const MemoryChoice& choice : fit_to_memory(options, world_size, dtype, kH100Bytes))
    std::cout << choice.to_string() << (options.training.memory_limit_gib ? "" : " (for a GPU of 80 GB)") << "\n\n";
  const Plan planned = make_plan(options, world_size, dtype);
  std::cout << planned.to_string() << compare_expert_dispatch(options, planned, dtype);
  if (draws) std::cout << '\n' << planned.draw_schedule();
  const double limit = options.training.memory_limit(kH100Bytes, planned.nccl_bytes());
  if (planned.tensor_bytes() <= limit || (!on_gpu && !options.training.memory_limit_gib)) return;
  std::cout << "\nThat is above the memory limit"
            << (options.training.memory_limit_gib ? "" : " for a GPU of 80 GB (training.memory_limit_gib)") << ".\n"
            << std::flush;
  constexpr int kShortPipeline = 4;  // Each trial plans all of a pipeline's ranks.
  if (searches == Toggle::kOn || (searches == Toggle::kAuto && planned.dims.pp.size() <= kShortPipeline)) {
    std::cout << advice_to_fit(options, planned, limit) << '\n';
  } else {
    std::cout << "--search=true looks for the fastest settings that fit, which takes several times as long.\n";
  }
}

void rehearse(Config config) {
  RehearsalOptions how;
  take_arguments(config, [&](Schema& s) { how.describe(s); });
  std::cout << rhea::rehearse(Options(config), how, console_logger()).to_string();
}

void print_default_ranks(const Config& config) {
  const Options options(config);
  options.require_ready();
  std::cout << std::max(1, options.job.device == DeviceChoice::kCpu ? 0 : visible_gpus()) << '\n';
}

}  // namespace rhea::cli
