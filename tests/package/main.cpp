// Trains as its arguments say, and reports whether LibTorch's CUDA back end was linked.
#include <ATen/detail/CUDAHooksInterface.h>

#include <iostream>

#include "rhea/framework/rhea.h"

int main(int argc, char** argv) {
  rhea::Trainer(rhea::Config::from_arguments({argv + 1, argv + argc})).train();
  const bool has_cuda = at::detail::getCUDAHooks().isBuilt();
  std::cout << "CUDA back end: " << has_cuda << '\n';
  return RHEA_WITH_CUDA != 0 && !has_cuda ? 1 : 0;
}
