#include "rhea/framework/compile/compile.h"

#include <set>

#include "rhea/framework/runtime/autograd.h"
#include "rhea/framework/runtime/set_for_now.h"

namespace rhea {
namespace {

thread_local std::shared_ptr<CompileBackend> current_backend;

class Eager final : public CompileBackend {
 public:
  Tensors run(const Region& region, const Region::Arguments& arguments) override { return region.function(arguments); }
};

RHEA_REGISTER_COMPILE_BACKEND("eager", Eager);

}  // namespace

Registry<CompileBackend>& compile_backends() {
  static Registry<CompileBackend> registry("compile back end");
  return registry;
}

std::string CompileSettings::default_backend() {
  return std::ranges::count(compile_backends().names(), "fuse") > 0 ? "fuse" : "eager";
}

std::shared_ptr<CompileBackend> make_backend(const CompileSettings& settings) {
  if (settings.backend == "fuse" && CompileSettings::default_backend() != "fuse")
    throw InputError("compile.backend is fuse, but this rhea was built with RHEA_ENABLE_FUSER=OFF. Use eager.");
  std::shared_ptr<CompileBackend> backend = compile_backends().make(settings.backend);
  backend->settings = settings;
  if (!settings.logger) backend->settings.logger = console_logger();
  if (const char* folder = std::getenv("RHEA_COMPILE_DUMP"); folder != nullptr && settings.dump_dir.empty())
    backend->settings.dump_dir = folder;
  return backend;
}

CompileScope::CompileScope(std::shared_ptr<CompileBackend> backend)
    : outer_(std::exchange(current_backend, std::move(backend))) {}

CompileScope::~CompileScope() { current_backend = std::move(outer_); }

Tensors detail::run_region(const Region& region, const Region::Arguments& arguments) {
  if (is_inside_region()) return region.function(arguments);  // It becomes part of the outer one.
  if (!current_backend) current_backend = make_backend({});
  const auto inside = set_for_now(is_inside_region(), true);
  return current_backend->run(region, arguments);
}

void CompileOptions::describe(Schema& s) {
  s.toggle("cuda_graph", cuda_graph,
           "Replay the whole step as one CUDA graph; `auto` does so on a GPU unless the step reads from it");
  s.toggle("blocks", blocks, "Compile the blocks of a PyTorch module with torch.compile; `auto` does so on a GPU");
  s.choices("passes", passes, {"transformer_block_bucketing"},
            "`transformer_block_bucketing` gathers and reduces a block's weights in one launch each, and prefetches "
            "the next block");
  // A build without the fuser knows its name, so that it can say what is missing.
  const Strings registered = compile_backends().names();
  std::set<std::string> names(registered.begin(), registered.end());
  names.insert("fuse");
  Strings choices{"auto"};
  choices.insert(choices.end(), names.begin(), names.end());
  std::string chosen = "auto";
  s.choice("backend", chosen, choices,
           "Runs the functions that plugins hand to rhea::compile; `auto` is `fuse` if it is built");
  if (chosen != "auto") functions.backend = chosen;
  s.field("strict", functions.strict,
          "Fail, instead of warning, when such a function calls an op that cannot be fused");
  s.field("dump_dir", functions.dump_dir, "A folder for their traces, fused groups, sources and compiler logs");
}

std::shared_ptr<CompileBackend> CompileOptions::backend(std::shared_ptr<Logger> logger) const {
  CompileSettings settings = functions;
  settings.logger = std::move(logger);
  return make_backend(settings);
}

}  // namespace rhea
