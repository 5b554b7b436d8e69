#pragma once

#include "rhea/framework/plan/plan.h"

namespace rhea {

/// The first lines of a run's log: its device, mesh, model, optimizer groups and data.
void introduce_run(Logger& logger, const Options& options, const Plan& plan, const DeviceInfo& device,
                   at::ScalarType dtype, const DataSource& data);

}  // namespace rhea
