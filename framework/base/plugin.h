#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

#include "rhea/framework/base/text.h"
#include "rhea/version.h"

#define RHEA_STAMP_PREFIX "rhea plugin for: "

namespace rhea {

/// Ends up in every library that registers something, where load_plugin() reads it before any of its code runs.
[[gnu::used]] inline constexpr char kPluginStamp[] =
    RHEA_STAMP_PREFIX "rhea " RHEA_VERSION " and LibTorch " RHEA_TORCH_VERSION;

/// Loads a shared library, once, for the rest of the process. Throws InputError if it is missing, was built against
/// another version, or registers a name that is in use.
void load_plugin(const std::filesystem::path& path);

/// Throws InputError. While a plugin loads, load_plugin() does so instead: an exception cannot leave its initialisers.
void refuse_registration(const std::string& reason);

class Callback;

/// The work for which rhea needs Python. The library does not link Python, so the package supplies these on import.
struct PythonHooks {
  Strings command;  ///< Starts another process with the package's `rhea` command.

  /// Runs a .py file of job.plugins.
  std::function<void(const std::string& path)> load_plugin;

  /// From a model's name on the Hugging Face Hub to its folder in the local cache.
  std::function<std::string(const std::string& name, const bool& with_weights)> download;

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
