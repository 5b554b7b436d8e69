#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "rhea/framework/base/text.h"

namespace rhea {

class Callback;

/// The work for which rhea needs Python. The library does not link Python, so the package supplies these on import.
struct PythonHooks {
  Strings command;  ///< Starts another process with the package's `rhea` command.

  /// Runs a .py file of job.plugins.
  std::function<void(const std::string& path)> load_plugin;

  /// By the tokenizer in a Hugging Face folder.
  std::function<std::vector<int64_t>(const std::string& folder, const std::string& text)> encode;
  std::function<std::string(const std::string& folder, const std::vector<int64_t>& ids)> decode;

  /// Makes the writer for metrics.enable_wandb, from a run's folder and its resolved config.
  std::function<std::shared_ptr<Callback>(const std::string& folder, const std::string& config, bool resumes)> wandb;
};

/// Empty in a program without Python.
std::optional<PythonHooks>& python_hooks();

/// The message for a feature that is asked for in such a program.
std::string needs_python(std::string_view feature);

/// How the user of this program prepares token files or a task: by the checkout's script, or by the package's command.
std::string prepare_command();
std::string prepare_task_command();

}  // namespace rhea
