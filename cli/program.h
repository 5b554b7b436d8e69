#pragma once

#include "rhea/framework/base/text.h"

namespace rhea::cli {

/// Runs the command that the arguments name. If that fails, it prints why and ends the process.
void run_program(const Strings& arguments);

}  // namespace rhea::cli
