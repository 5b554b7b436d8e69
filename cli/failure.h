#pragma once

#include <functional>
#include <string>

namespace rhea::cli {

void name_rank_in_errors(int rank);

/// Leaves at once: tearing down a job whose peers are stuck could hang.
[[noreturn]] void fail(const std::string& message, int status);

/// Runs `action` and reports its failure while the objects around it still live.
void reporting_errors(const std::function<void()>& action);

}  // namespace rhea::cli
