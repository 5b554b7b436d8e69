#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/random/launch.h"

namespace rhea::kernels {
namespace {

__global__ void normal_kernel(const __grid_constant__ NormalArgs args) {
  if (global_thread() < args.count) args.fill(global_thread());
}

}  // namespace

void launch_normal(const NormalArgs& args, Stream stream) {
  launch(normal_kernel, flat_grid(args.count), stream, args);
}

}  // namespace rhea::kernels
