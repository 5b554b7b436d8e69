#include "rhea/framework/base/python_hooks.h"

namespace rhea {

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
