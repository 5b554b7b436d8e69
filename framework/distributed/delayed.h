#pragma once

#include "rhea/framework/distributed/communicator.h"

namespace rhea {

/// The same collectives, made late, so that code which does not wait for one reads the wrong values. On a GPU, each
/// starts after a random pause of up to `most_seconds`. On the CPU, its results are NaN until the wait.
std::shared_ptr<Communicator> delayed(std::shared_ptr<Communicator> communicator, at::Device device,
                                      double most_seconds);

}  // namespace rhea
