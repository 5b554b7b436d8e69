#include "rhea/framework/base/plugin.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "rhea/framework/base/error.h"
#include "rhea/framework/base/file.h"

namespace rhea {
namespace {

thread_local Strings* refusals = nullptr;

void check_stamp(const std::filesystem::path& path) {
  constexpr std::string_view kPrefix = RHEA_STAMP_PREFIX;
  const MappedFile file(path);
  const size_t place = file.bytes().find(kPrefix);
  if (!file.bytes().starts_with("\177ELF") || place == std::string_view::npos)
    throw InputError("it is not a shared library that registers anything with rhea");
  const std::string_view rest = file.bytes().substr(place + kPrefix.size());
  const std::string_view theirs = rest.substr(0, rest.find('\0'));
  const std::string_view ours = std::string_view(kPluginStamp).substr(kPrefix.size());
  if (theirs != ours)
    throw InputError("it was built against ", quote(theirs), ", but this is ", ours, ". Build it again.");
}

/// A plugin takes rhea's symbols from the process. Python loads rhea without offering them to other libraries.
void offer_own_symbols() {
  if (Dl_info own{}; dladdr(reinterpret_cast<void*>(&offer_own_symbols), &own) != 0)
    dlopen(own.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL);
}

}  // namespace

void load_plugin(const std::filesystem::path& path) {
  if (path.extension() == ".py") {
    if (const auto& python = python_hooks()) return python->load_plugin(path);
    throw InputError("job.plugins: ", needs_python(path.string()));
  }
  static std::mutex mutex;
  static std::map<void*, Strings> refused;  // A library's initialisers run only the first time.
  const std::scoped_lock lock(mutex);
  try {
    check_stamp(path);
    offer_own_symbols();
    Strings reasons;
    refusals = &reasons;
    void* library = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
    refusals = nullptr;
    if (library == nullptr) throw InputError(dlerror(), ". If rhea has changed, build the plugin again.");
    const Strings& known = refused.try_emplace(library, reasons).first->second;
    if (!known.empty()) throw InputError(join(known, "; "));
  } catch (const InputError& error) {
    throw InputError("job.plugins: ", path.string(), ": ", error.what());
  }
}

void refuse_registration(const std::string& reason) {
  if (refusals == nullptr) throw InputError(reason);
  refusals->push_back(reason);
}

std::optional<PythonHooks>& python_hooks() {
  static std::optional<PythonHooks> hooks;
  return hooks;
}

std::string needs_python(std::string_view feature) {
  return str(feature, " needs Python, and this program has none. Install rhea with pip, and use the `rhea` command ",
             "that this gives (docs/python.md).");
}

std::string prepare_command() { return python_hooks() ? "rhea prepare" : "scripts/prepare_data.py"; }
std::string prepare_task_command() { return python_hooks() ? "rhea prepare-task" : "scripts/prepare_task.py"; }

}  // namespace rhea
