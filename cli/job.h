#pragma once

#include "rhea/framework/base/file.h"
#include "rhea/framework/base/text.h"

namespace rhea::cli {

/// Runs `rhea train` as this many processes on this host, and waits. Their output goes to `log`. If one fails, it ends
/// the others and throws that rank's message.
void run_training(const Strings& arguments, int ranks, const fs::path& log);

}  // namespace rhea::cli
