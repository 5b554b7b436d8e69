#pragma once

#include "rhea/framework/config/config.h"

namespace rhea::cli {

/// The commands, and the options of this config's model and optimizer.
std::string help_text(const Config& config);

/// The Markdown page of all options, for every registered model and optimizer.
std::string reference_page();

}  // namespace rhea::cli
