// Reads torchtitan 0.2's configs. Each of its keys is honoured, or has no effect and is noted, or is refused because
// leaving it out would change the result. docs/torchtitan.md lists them.
#pragma once

#include <functional>

#include "rhea/framework/config/config.h"

namespace rhea::torchtitan {

struct Translation {
  Value config;   ///< With rhea's keys alone.
  Strings notes;  ///< For the log.
  Strings errors;

  /// What must be done before it can train, such as tokenizing its text. It can be planned all the same.
  Strings needs;
};

/// Whether a key, or its value, is a plugin's, and so not torchtitan's.
using Ownership = std::function<bool(const std::string& key)>;

/// Any config may use torchtitan's keys, and its flavors that rhea lacks. A TOML file also gets its defaults, and its
/// sizes for every flavor.
Translation translate(const Config& config, const Ownership& plugin_owns);

}  // namespace rhea::torchtitan
