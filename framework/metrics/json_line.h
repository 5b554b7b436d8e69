// A step's line of metrics.jsonl.
#pragma once

#include "rhea/framework/base/text.h"
#include "rhea/framework/metrics/step_metrics.h"

namespace rhea {

std::string json_line_of(const StepMetrics& metrics);

/// The inverse. A line does not say whose the further values were, so they all come back as `extra`.
StepMetrics metrics_in(const std::string& line);

/// The keys under which a line has StepMetrics' own fields.
const Strings& fixed_metric_names();

}  // namespace rhea
