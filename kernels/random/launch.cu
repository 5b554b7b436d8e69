#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/random/launch.h"

namespace rhea::kernels {
namespace {

__global__ void random_kernel(const __grid_constant__ RandomArgs args) {
  if (global_thread() < args.count) args.fill(global_thread());
}

}  // namespace

void launch_random(const RandomArgs& args, Stream stream) {
  launch(random_kernel, flat_grid(args.count), stream, args);
}

}  // namespace rhea::kernels
