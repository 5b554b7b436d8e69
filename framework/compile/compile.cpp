#include "rhea/framework/compile/compile.h"

#include "rhea/framework/runtime/set_for_now.h"

namespace rhea {
namespace {

thread_local std::shared_ptr<CompileBackend> current_backend;
thread_local bool inside_region = false;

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

bool is_inside_region() { return inside_region; }

Tensors detail::run_region(const Region& region, const Region::Arguments& arguments) {
  if (inside_region) return region.function(arguments);  // It becomes part of the outer one.
  if (!current_backend) current_backend = make_backend({});
  const auto inside = set_for_now(inside_region, true);
  return current_backend->run(region, arguments);
}

}  // namespace rhea
