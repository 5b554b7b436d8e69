#pragma once

#include "rhea/framework/distributed/parallel_dims.h"
#include "rhea/framework/optim/updater.h"

namespace rhea {

/// Stacks the matrices of one shape, and takes them through a MatrixRule in batches whose scratch memory is bounded.
/// The state of the whole group is saved under the name of the parameter `first`.
std::unique_ptr<Updater> make_matrix_updater(const Cohorts& cohorts, const Parameter& first, const ParallelDims& dims);

}  // namespace rhea
