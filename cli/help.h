#pragma once

#include "rhea/framework/config/config.h"
#include "rhea/framework/config/schema.h"

namespace rhea::cli {

/// Its type and its limits.
std::string values_of(const OptionDoc& doc);

/// The commands, and the options of this config's model and optimizer.
std::string help_text(const Config& config);

/// The Markdown page of all options, for every registered model and optimizer.
std::string reference_page();

}  // namespace rhea::cli
