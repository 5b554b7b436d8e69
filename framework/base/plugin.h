#pragma once

#include <filesystem>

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

}  // namespace rhea
