#include "rhea/framework/job/callback.h"

namespace rhea {

Registry<PluginCallback>& callback_registry() {
  static Registry<PluginCallback> registry("callback");
  return registry;
}

PluginCallbacks describe_callbacks(Schema& s) {
  PluginCallbacks callbacks;
  std::map<std::string, int> uses;
  s.list("callbacks", "Callbacks that plugins register: each has a `name`, and its own options", [&](Schema& item) {
    const Strings names = callback_registry().names();
    if (names.empty())
      throw InputError(item.origin(), ": job.callbacks needs a library in job.plugins that registers one");
    if (!item.is_set("name")) throw InputError(item.origin(), ": each of job.callbacks needs a name: ", join(names));
    std::string name;
    item.choice("name", name, names, "Of the callback");
    const int use = ++uses[name];
    callbacks.emplace_back(use > 1 ? str(name, ".", use) : name, callback_registry().make(name)).second->describe(item);
  });
  return callbacks;
}

}  // namespace rhea
