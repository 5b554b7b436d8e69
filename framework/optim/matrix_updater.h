#pragma once

#include "rhea/framework/distributed/parallel_dims.h"
#include "rhea/framework/optim/updater.h"

namespace rhea {

/// Stacks the matrices of one shape, and takes them through a MatrixRule in batches whose scratch memory is bounded.
std::unique_ptr<Updater> make_matrix_updater(const Parameters& parameters, const GroupOptions& group,
                                             const ParallelDims& dims);

}  // namespace rhea
