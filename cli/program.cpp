#include "program.h"

#include <c10/util/Logging.h>
#include <sys/resource.h>

#include <csignal>
#include <iostream>

#include "commands.h"
#include "failure.h"
#include "help.h"
#include "rhea/framework/base/error.h"
#include "rhea/framework/distributed/launch.h"
#include "rhea/framework/runtime/device.h"
#include "rhea/version.h"

namespace rhea::cli {
namespace {

const std::map<std::string, std::function<void(const Config&)>> kCommands{
    {"train", train},
    {"plan", plan},
    {"rehearse", rehearse},
    {"check", check},
    {"version",
     [](const Config& /*config*/) { std::cout << "rhea " RHEA_VERSION " (" << library_versions() << ")\n"; }},
    {"export", export_model},
    {"generate", generate},
    {"eval", evaluate},
    {"data", show_data},
    {"inspect", inspect},
    {"ranks", print_default_ranks},
    {"options", [](const Config& /*config*/) { std::cout << reference_page(); }},
    {"help", [](const Config& config) { std::cout << help_text(config); }}};

void run(Strings arguments) {
  if (arguments == Strings{"--version"}) arguments = {"version"};
  const bool wants_help =
      std::erase_if(arguments, [](const std::string& word) { return word == "--help" || word == "-h"; }) > 0;
  std::string command = arguments.empty() || arguments[0].starts_with('-') ? "" : arguments[0];
  if (!command.empty()) arguments.erase(arguments.begin());
  if (wants_help) command = "help";
  if (!kCommands.contains(command)) {
    Strings names;
    for (const auto& entry : kCommands) names.push_back(entry.first);
    throw InputError(command.empty() ? "no command given."
                                     : str("unknown command ", quote(command), ".", suggestion(command, names)),
                     " The commands are ", join(names), "; see rhea --help.");
  }
  if (const Launch launch = command == "train" || command == "eval" ? Launch::detect() : Launch();
      launch.world_size > 1)
    name_rank_in_errors(launch.rank);
  kCommands.at(command)(Config::from_arguments(arguments));
}

}  // namespace

void take_arguments(Config& config, const Schema::Describe& describe) {
  Value own{.kind = Value::Kind::kMap};
  for (const Schema blank = Schema::read({}, describe); const OptionDoc& doc : blank.docs())
    std::ranges::move(config.take(doc.key).items, std::back_inserter(own.items));
  Schema::read(own, describe);
}

void run_program(const Strings& arguments) {
  c10::initLogging();             // Reads TORCH_CPP_LOG_LEVEL.
  std::signal(SIGXFSZ, SIG_IGN);  // A file size limit then fails the write, as a full disk does.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {  // A checkpoint may have thousands of shards.
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  reporting_errors([&] { run(arguments); });
  std::cout.flush();
}

}  // namespace rhea::cli
